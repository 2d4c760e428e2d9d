#pragma once

#include <google/protobuf/arena.h>

namespace weightsync {

// A message with a part for each of many pieces. On the heap it would take several allocations for each.
template <typename Message>
class OnArena {
 public:
  Message& operator*() { return *message_; }
  Message* operator->() { return message_; }

 private:
  google::protobuf::Arena arena_;
  Message* const message_ = google::protobuf::Arena::CreateMessage<Message>(&arena_);
};

}  // namespace weightsync
