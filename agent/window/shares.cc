#include "agent/window/shares.h"

namespace weightsync::window {

void Shares::Add(const memory::SharedArena& arena, const std::shared_ptr<const void>& owner, bool pins) {
  auto found = mapped_.find(arena.number);
  if (found == mapped_.end() || found->second.arena.expired()) {
    Prune();
    found = mapped_.emplace(arena.number, Mapped{owner}).first;
    pb::ToRank message;
    message.mutable_share()->set_memory(arena.number);
    message.mutable_share()->set_bytes(arena.bytes);
    message.mutable_share()->set_writable(arena.writable);
    channel_.Send(message, arena.file.get());
  }
  if (pins && found->second.pinned == nullptr) found->second.pinned = arena.grant;
}

void Shares::Prune() {
  pb::ToRank message;
  std::erase_if(mapped_, [&](const auto& entry) {
    if (!entry.second.arena.expired()) return false;
    message.mutable_unshare()->add_memories(entry.first);
    return true;
  });
  if (message.has_unshare()) channel_.Send(message);
}

}  // namespace weightsync::window
