#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "agent/transport/transport.h"
#include "common/interrupt.h"
#include "common/queue.h"

namespace weightsync {

// One call of one rank, as seen from its agent.
struct Exchange {
  // Ends the call: its work stops, and so does its wait for a directive.
  void Fail(const absl::Status& cause) {
    interrupt.Raise(cause);
    directives.Close();
  }

  uint64_t sequence = 0;
  Queue<pb::Directive> directives;
  Interrupt interrupt;
};

// A node's link to a sync's coordinator. It reconnects by itself and then joins its members again, which
// is how a restarted coordinator learns of them. Thread-safe.
class Link {
 public:
  struct Options {
    std::function<pb::NodeHello()> hello;
    // Gets the directives that are for the node itself, in order, on the link's thread.
    std::function<void(const pb::Directive&)> on_directive;
  };

  Link(Transport& transport, std::string coordinator, Options options);
  ~Link();

  std::string coordinator() const;
  // To the members, a move is the same as the coordinator's restart.
  void SetCoordinator(const std::string& address);
  // Why the coordinator has not been heard from since `time`, if it has not.
  absl::Status DownSince(Time time) const;
  bool UpSince(Time time) const;

  // Neither may use the link, nor block for long.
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

  std::shared_ptr<Exchange> Call(uint64_t member, const pb::Call& call, uint64_t plan_key);
  // Sends a Done or a cancel.
  void Send(uint64_t member, const Exchange& exchange, pb::Event event);

  void SendSecured(uint64_t member, uint64_t version, bool reached);
  void SendStaged(uint64_t version);
  void SendState(uint64_t sequence, pb::SyncState state);

  // Sends a check or a status request. Its one directive is the answer. It is forgotten when the caller drops
  // it.
  std::shared_ptr<Exchange> Ask(pb::Event event);

 private:
  struct Entry {
    void Evict(const absl::Status& cause);

    pb::Join join;
    Client client;
    bool admitted = false;
    absl::Status evicted;
    std::shared_ptr<Exchange> exchange = std::make_shared<Exchange>();
  };

  void Run();
  // Starts the queue of events for the next connection.
  void Rewind() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void PushJoin(uint64_t member, const Entry& entry, uint64_t outlived = 0)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Silence() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void FailQuestions(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Route(pb::Directive&& directive);

  Transport& transport_;
  const Options options_;
  mutable absl::Mutex mutex_;
  std::string coordinator_ ABSL_GUARDED_BY(mutex_);
  // Ends the present connection.
  std::shared_ptr<Interrupt> hang_up_ ABSL_GUARDED_BY(mutex_) = std::make_shared<Interrupt>();
  std::optional<Time> down_since_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  Time up_since_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Entry> members_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::weak_ptr<Exchange>> questions_ ABSL_GUARDED_BY(mutex_);  // By sequence.
  std::shared_ptr<Queue<pb::Event>> events_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_failure_ ABSL_GUARDED_BY(mutex_);
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
  Interrupt stop_;
  std::jthread thread_;
};

}  // namespace weightsync
