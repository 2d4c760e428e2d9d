#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "agent/transport/transport.h"
#include "common/interrupt.h"
#include "common/queue.h"

namespace weightsync::node {

// One call of one rank, as seen from its agent.
struct PendingCall {
  // Ends the call: its work stops, and so does its wait for a directive.
  void Fail(const absl::Status& cause) {
    interrupt.Raise(cause);
    directives.Close();
  }

  uint64_t sequence = 0;
  Queue<pb::Directive> directives;
  Interrupt interrupt;
};

// A node's connection to a sync's coordinator. It reconnects by itself and then joins its members again,
// which is how a restarted coordinator learns of them. Thread-safe.
class CoordinatorClient {
 public:
  struct Options {
    std::function<pb::NodeHello()> hello;
    // Gets the directives that are for the node itself, in order, on the connection's thread.
    std::function<void(const pb::Directive&)> on_directive;
  };

  CoordinatorClient(transport::Transport& transport, std::string address, Options options);
  ~CoordinatorClient() { stop_.Raise(absl::CancelledError()); }

  std::string address() const {
    absl::MutexLock lock(&mutex_);
    return address_;
  }
  // To the members, a move is the same as the coordinator's restart.
  void SetAddress(const std::string& address);
  // Why it has ended for good, or never began.
  absl::Status closed() const {
    absl::MutexLock lock(&mutex_);
    return closed_;
  }
  // Why the coordinator has not been heard from since `time`, if it has not.
  absl::Status DownSince(Time time) const {
    absl::MutexLock lock(&mutex_);
    return down_since_ && *down_since_ <= time ? Silence() : absl::OkStatus();
  }
  bool UpSince(Time time) const {
    absl::MutexLock lock(&mutex_);
    return !down_since_ && up_since_ <= time;
  }

  // Neither may use this class, nor block for long.
  struct Client {
    std::function<bool()> gone;
    Interrupt::Wake on_superseded;
  };
  // Waits until the coordinator has admitted the member. Whatever the result, call Leave afterwards.
  absl::Status Join(uint64_t member, const pb::Join& join, Time deadline, Client client);
  void Leave(uint64_t member);
  // For when the member must join again. See pb::Join::holds.
  void SetHolds(uint64_t member, uint64_t version);
  // Fails the member's present call and all later ones.
  void Evict(uint64_t member, const absl::Status& cause);
  // Evicts everyone, and hangs up for good.
  void Close(const absl::Status& cause);

  std::shared_ptr<PendingCall> Call(uint64_t member, const pb::Call& call, uint64_t plan_key);
  void Send(pb::Event event);

  // Sends a check or a status request. Its one directive is the answer. Dropping the result cancels it.
  std::shared_ptr<PendingCall> Ask(pb::Event event);

 private:
  struct Entry {
    void Evict(const absl::Status& cause);

    pb::Join join;
    Client client;
    bool admitted = false;
    absl::Status evicted;
    std::shared_ptr<PendingCall> pending = std::make_shared<PendingCall>();
  };

  void Run();
  // Starts the queue of events for the next connection.
  void Rewind() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void PushJoin(uint64_t member, const Entry& entry, uint64_t outlived = 0)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Silence() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void FailQuestions(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Route(pb::Directive&& directive);

  transport::Transport& transport_;
  const Options options_;
  mutable absl::Mutex mutex_;
  std::string address_ ABSL_GUARDED_BY(mutex_);
  // Ends the present connection.
  std::shared_ptr<Interrupt> hang_up_ ABSL_GUARDED_BY(mutex_) = std::make_shared<Interrupt>();
  std::optional<Time> down_since_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  Time up_since_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Entry> members_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::weak_ptr<PendingCall>> questions_ ABSL_GUARDED_BY(mutex_);  // By sequence.
  std::shared_ptr<Queue<pb::Event>> events_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_failure_ ABSL_GUARDED_BY(mutex_);
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
  Interrupt stop_;
  std::jthread thread_;
};

}  // namespace weightsync::node
