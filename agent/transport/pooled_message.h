#pragma once

#include <google/protobuf/arena.h>

#include <memory>

namespace weightsync::transport {

// A message whose parts are cut from a few blocks. A batch of small pieces would otherwise spend more time in
// malloc than on its bytes. Moving the message itself copies it.
template <typename Message>
std::shared_ptr<Message> NewPooledMessage() {
  google::protobuf::ArenaOptions options;
  options.start_block_size = 512;
  options.max_block_size = 32 << 10;
  const auto blocks = std::make_shared<google::protobuf::Arena>(options);
  return {blocks, google::protobuf::Arena::CreateMessage<Message>(blocks.get())};
}

}  // namespace weightsync::transport
