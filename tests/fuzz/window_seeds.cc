#include "tests/fuzz/window_seeds.h"

#include <google/protobuf/text_format.h>

#include "tests/fuzz/framing.h"
#include "tests/fuzz/target.h"
#include "window.pb.h"

namespace weightsync::fuzz {
namespace {

std::string Conversation(const std::vector<std::string>& messages) {
  std::string bytes;
  for (const std::string& text : messages) {
    pb::ToAgent message;
    REQUIRE(google::protobuf::TextFormat::ParseFromString(text, &message));
    bytes += Framed(message);
  }
  return bytes;
}

// Four of a tensor's eight rows.
std::string Half(const std::string& name, int row, int view, int traits = 0) {
  return "shards { name: '" + name + "' dtype: 'bfloat16' width: 2 shape: [8, 6] offset: [" +
         std::to_string(row) + ", 0] extent: [4, 6] view: " + std::to_string(view) +
         " traits: " + std::to_string(traits) + " }";
}

}  // namespace

std::vector<std::string> WindowSeeds() {
  const std::string hello = "hello { protocol: 1 release: '1.0' }";
  const std::string top = "layout {" + Half("w", 0, 0) + "}";
  const std::string bottom = "layout {" + Half("w", 4, 0) + "}";
  const std::string both = "layout {" + Half("w", 0, 0) + Half("w", 4, 1) + "}";
  const std::string tied = "layout {" + Half("w", 0, 0) + Half("w", 4, 1) + Half("head", 0, 0) +
                           Half("head", 4, 1) + Half("a.excluded", 0, 4) + "}";
  const std::string frozen = Half("w", 0, 0, pb::Shard::FROZEN) + Half("w", 4, 1, pb::Shard::FROZEN);
  const std::string adapter =
      Half("lora_A", 0, 2, pb::Shard::ADAPTER) + Half("lora_A", 4, 3, pb::Shard::ADAPTER);
  const std::string blocks =
      "layout { shards { name: 'w' dtype: 'float32' width: 4 shape: [2, 3, 100000] offset: [0, 0, 0] "
      "extent: [2, 3, 100000] } }";
  const std::string publish = "call { kind: PUBLISH step: 1 publishes: 1 }";
  const std::string update = "call { kind: UPDATE version: 1 fresh: true }";
  const std::string digest =
      "call { kind: UPDATE version: 1 digest { version: 1 salts { key: 0 value: 1 } "
      "salts { key: 1 value: 2 } salts { key: 2 value: 3 } } }";
  return {
      Conversation({hello, "check { sync: 'default' timeout_seconds: 1.5 }"}),
      Conversation({hello, "join { role: TRAINER world_size: 1 token: 1 seen: 4 " + tied + "}", publish,
                    "ack { hook: true prepared { marks { since: 4 unmarked: [0, 1] reasons: 'none' } } }",
                    "ack { slot: 0 }", "ack { slot: 2 error: 'raised' }", "ack { slot: 1 }",
                    "call { kind: SERVE " + both + "}", "stop {}"}),
      Conversation({hello, "join { world_size: 1 token: 2 " + both + "}", "call { kind: SNAPSHOT }",
                    "ack { hook: true inventory { unreadable: 'table' " + tied + "} }"}),
      Conversation({"join { role: TRAINER world_size: 2 token: 1 " + top + "}", publish,
                    "join { role: TRAINER rank: 1 world_size: 2 token: 2 " + bottom + "}", publish,
                    "join { replica: 'r' world_size: 2 token: 3 " + bottom + "}", update,
                    "join { replica: 'r' rank: 1 world_size: 2 token: 4 " + top + "}", update, "check {}"}),
      Conversation({"join { role: TRAINER world_size: 1 layout {" + frozen + adapter + "} }", publish,
                    "join { world_size: 1 layout { loader: true " + frozen + "} }", update}),
      Conversation({"join { role: TRAINER world_size: 1 " + blocks + "}", publish,
                    "join { world_size: 1 resumed: true seen: 2 holds: 2 " + blocks + "}", update}),
      Conversation({"join { world_size: 1 resumed: true seen: 1 holds: 1 " + tied + "}", digest,
                    "status { trial {" + Half("w", 0, 0) + Half("w", 4, 1) + "} }"}),
  };
}

}  // namespace weightsync::fuzz
