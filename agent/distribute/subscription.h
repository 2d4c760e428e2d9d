#pragma once

#include <functional>
#include <map>
#include <thread>

#include "agent/distribute/manifest_cache.h"

namespace weightsync::distribute {

// Watches some lists of pieces, for lanes that have the same relays. It takes them all in one stream from the
// nearest relay that works. Only if there is none does it open a stream to each trainer node, so the streams
// of a sync grow with its trainer nodes plus its rollout nodes, and not with their product. Thread-safe.
class Subscription {
 public:
  // By key, each with whether its frames are wanted, or only its fingerprints.
  using Lists = std::map<uint64_t, std::pair<std::shared_ptr<const PieceList>, bool>>;
  // These are called from the subscription's threads.
  struct Owner {
    std::function<void(pb::PieceBatch&, const Payload&)> store;
    // Something has come, or a stream has ended. `silent` is the relay, if it was one that fell silent.
    std::function<void(const std::string* silent)> progressed;
    // The share of a whole version that the node has room for, up to 1.
    std::function<double()> room;
    // Every rank here holds this version.
    std::function<uint64_t()> floor;
  };
  struct Progress {
    uint64_t closed;  // Nothing more will come for this version or an older one.
    bool live = true;
    uint64_t opened = closed;
    Time heard = Clock::now();
  };

  // It begins after that version.
  Subscription(Peers& peers, const Owner& owner, uint64_t lane, Lists lists, uint64_t after);
  ~Subscription() { Stop(); }
  // Its progress stays as it was. The next node would take a stream that is no longer live for a failure, and
  // turn to the trainer, though another subscription is about to carry on.
  void Stop();
  // The lane's chain has changed.
  void ReconnectIfChanged();

  const Lists& lists() const { return lists_; }
  // By trainer node.
  std::map<std::string, Progress> progress() const {
    absl::ReaderMutexLock lock(&mutex_);
    return progress_;
  }
  // Whether more may yet come of the version, for a list of that trainer node.
  bool Awaits(const std::string& source, uint64_t version) const;

 private:
  // How the lists are being taken.
  struct Streams {
    std::optional<std::string> relay;
    double room = 0;
    std::shared_ptr<Interrupt> hang_up = std::make_shared<Interrupt>();
  };

  void Run();
  void FollowTrainer(const std::string& source, const Streams& streams);
  absl::Status Watch(const std::string& address, pb::PieceQuery::Role role,
                     const std::vector<std::string>& sources, const Streams& streams);
  void SetLive(const std::vector<std::string>& sources, bool live, const std::string* silent = nullptr);

  Peers& peers_;
  const Owner& owner_;
  const uint64_t lane_;
  const Lists lists_;
  mutable absl::Mutex mutex_;
  std::map<std::string, Progress> progress_ ABSL_GUARDED_BY(mutex_);
  Streams streams_ ABSL_GUARDED_BY(mutex_);
  Interrupt stop_;
  std::jthread thread_;
};

}  // namespace weightsync::distribute
