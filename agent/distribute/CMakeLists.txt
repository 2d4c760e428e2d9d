add_library(agent_distribute
  fetcher.cc host_copy.cc manifest_cache.cc peer_source.cc peers.cc piece_cache.cc relay.cc subscription.cc
  subscriptions.cc)
target_link_libraries(agent_distribute PUBLIC agent_publish)
