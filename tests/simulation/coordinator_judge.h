#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "agent/server/coordinator_host.h"
#include "tests/simulation/observations.h"

namespace weightsync::simulation {

// Holds one coordinator to the rules for commits, rounds, retention and deadlines. It sees all that the
// coordinator hears and says, and keeps its own account of the members.
class CoordinatorJudge {
 public:
  CoordinatorJudge(Observations& observed, server::CoordinatorHost& coordinator, const Process& process)
      : observed_(observed), coordinator_(coordinator), process_(process) {}

  // These three come just before the coordinator is told. `flush` passes the connection's waiting directives
  // to OnDirective. Returns the connection's number.
  int OnAttach(const pb::NodeHello& hello, std::function<void()> flush);
  void OnEvent(int connection, const pb::Event& event);
  void OnDetach(int connection);

  void OnDirective(int connection, const pb::Directive& directive);

 private:
  struct Connection {
    std::string node;
    std::function<void()> flush;
    std::map<uint64_t, pb::Join> joining;  // By member id.
    pb::Retain retain;
    uint64_t committed = 0;
  };
  struct Member {
    bool trainer() const { return join.role() == pb::Join::TRAINER; }
    bool SameJob(const Member& other) const {
      return join.role() == other.join.role() && join.replica() == other.join.replica();
    }
    bool ConflictsWith(const Member& other) const {
      return SameJob(other) &&
             (other.join.rank() == join.rank() || other.join.world_size() != join.world_size());
    }

    int connection;
    pb::Join join;
    Time admitted = Now();
    uint64_t sequence = 0;
    std::optional<pb::Call> call;
    Time waiting_since;
    // The work that it has been given and has not finished.
    pb::Directive::BodyCase pending = pb::Directive::BODY_NOT_SET;
    uint64_t round = 0;  // The version of its last round.
    bool verified = false;
  };
  struct Attempt {
    uint64_t version = 0;
    Time opened;
    uint32_t world_size = 0;
    std::map<uint32_t, int64_t> filled;  // Each rank's step.
    bool open = false;
  };

  // Checks what must hold between two events.
  void CheckIdleState();
  void Admit(int connection, uint64_t id);
  void Remove(const std::function<bool(uint64_t id, const Member&)>& gone);
  void EndCall(Member& member);
  void OnDone(Member& member, const pb::Done& done);
  void OnEvict(uint64_t id, const pb::Failure& cause);
  void OnFill(const Member& member, const pb::Fill& fill);
  void OnCommit(Connection& connection, const pb::CommitRecord& record);
  void OnRound(Member& member, const pb::Round& round);
  void OnRetain(Connection& connection, const pb::Retain& retain);
  void OnOutcome(Member& member, const pb::Outcome& outcome);
  void RequireVerified(const Member& member, uint64_t version, bool finished) const;

  Observations& observed_;
  server::CoordinatorHost& coordinator_;
  const Process& process_;
  int connections_made_ = 0;
  std::map<int, Connection> connections_;
  std::map<uint64_t, Member> members_;   // By member id.
  std::map<uint64_t, Member> trainers_;  // By token: those that it has admitted, present or not.
  std::set<uint64_t> replaced_;          // Tokens of the trainer ranks that this coordinator has superseded.
  std::set<uint64_t> retired_;  // Tokens that an earlier coordinator superseded, as nodes have told this one.
  Time last_departure_;
  uint64_t highest_ = 0;  // The highest version that the coordinator has heard of or opened.
  uint64_t incarnation_ = 0;
  Attempt attempt_;
};

}  // namespace weightsync::simulation
