#include "operator/reconcile/reconcile.h"

#include <gmock/gmock.h>

#include <random>

namespace weightsync {
namespace {

using kube::Json;
using kube::TextAt;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Key;

// A healthy sync at version 3: a trainer on node "t", which coordinates, and one replica on node "r".
class ReconcileTest : public testing::Test {
 protected:
  ReconcileTest() {
    AddPod("trainer", "t");
    AddPod("rollout", "r");
    for (const char* node : {"r", "t"}) {
      AgentSight& agent = observed_.agents[node] = {std::string(node) + ":1", true};
      pb::SyncState& state = agent.sync.emplace();
      state.set_uid("u");
      state.set_revision(1);
      state.set_coordinator("t@t:1");
    }
    roster().mutable_last_update()->set_version(3);
    pb::ReplicaState& replica = *roster().add_replicas();
    replica.set_group("default");
    replica.set_name("a");
    replica.add_pods("rollout-r");
    replica.set_version(3);
    for (pb::RankGroupState* ranks : {roster().mutable_trainer(), replica.mutable_rank_group()}) {
      ranks->set_ranks(1);
      ranks->set_world_size(1);
    }
    Settle();
  }

  void AddPod(const std::string& role, const std::string& node, const std::string& name_space = "n") {
    const std::string name = role + "-" + node;
    pods_.push_back(
        std::make_shared<Pod>(Pod{{name_space, name, name}, {{"role", role}}, node, "", Verdict()}));
  }

  pb::SyncState& state(const std::string& node) {
    return observed_.agents.at(node).sync.value();
  }  // NOLINT(bugprone-unchecked-optional-access)
  pb::Roster& roster() { return *state("t").mutable_roster(); }
  pb::ReplicaState& replica() { return *roster().mutable_replicas(0); }
  void Silence(const std::string& node) { observed_.agents[node] = {node + ":1", false, "it is silent."}; }

  Decision Decide() {
    now_ += absl::Minutes(1);
    return Reconcile(Resource::Read(object_), pods_, observed_, now_);
  }

  // Stores the status, as the API server would.
  Decision Settle() {
    Decision decision = Decide();
    if (decision.status) object_["status"] = Json::parse(decision.status->dump());
    return decision;
  }

  std::string Condition(const char* type) {
    Settle();
    const Json& condition = FindCondition(object_["status"], type);
    return TextAt(condition, "status") + " " + TextAt(condition, "reason");
  }

  std::string Coordinator() {
    Settle();
    return TextAt(object_, "status", "coordinator", "node");
  }

  Json object_ = Json::parse(R"({
    "metadata": {"namespace": "n", "name": "job", "uid": "u", "generation": 1},
    "spec": {"trainer": {"selector": {"matchLabels": {"role": "trainer"}}},
             "rollouts": [{"selector": {"matchLabels": {"role": "rollout"}}}]}})");
  Pods pods_;
  Observed observed_;
  absl::Time now_ = absl::UnixEpoch();
};

TEST_F(ReconcileTest, AHealthySyncIsReadyAndNeedsNoWrite) {
  EXPECT_EQ(Condition("Ready"), "True Current");
  EXPECT_EQ(Condition("Degraded"), "False Healthy");
  const Decision decision = Decide();
  EXPECT_FALSE(decision.status.has_value());
  EXPECT_THAT(decision.events, IsEmpty());
  EXPECT_EQ(decision.gates.at("rollout-r").status, "True");
  EXPECT_EQ(decision.assignment.sync.highest_version(), 3);
}

TEST_F(ReconcileTest, ANewVersionIsAWriteAndNoEventOrTransition) {
  const Json conditions = object_["status"]["conditions"];
  roster().mutable_last_update()->set_version(4);
  EXPECT_THAT(Settle().events, IsEmpty());
  EXPECT_EQ(object_["status"]["replicas"], "0/1");
  EXPECT_EQ(object_["status"]["conditions"], conditions);
}

TEST_F(ReconcileTest, AReplicaThatIsBrieflyBehindCountsAsReady) {
  roster().mutable_last_update()->set_version(4);
  EXPECT_EQ(Condition("Ready"), "True Current");
  EXPECT_EQ(object_["status"]["readyReplicas"], "1/1");
  replica().set_stale(true);
  replica().mutable_rank_group()->add_pod_names("rollout-r");
  replica().mutable_rank_group()->add_nodes("r@r:1");
  EXPECT_EQ(Condition("Ready"), "False ReplicasBehind");
  EXPECT_EQ(object_["status"]["readyReplicas"], "0/1");
  EXPECT_THAT(object_["status"]["conditions"][0].dump(), HasSubstr("(pod rollout-r on r)"));
}

TEST_F(ReconcileTest, ALabelledPodThatWasNotInjectedIsToldOfThePolicy) {
  pods_.back() = std::make_shared<Pod>(Pod::Read(Json::parse(R"({
    "metadata": {"namespace": "n", "name": "p", "labels": {"role": "rollout", "weightsync.io/sync": "job"}},
    "spec": {"nodeName": "r", "volumes": [{"hostPath": {"path": "/models"}}]}})")));
  roster().clear_replicas();
  EXPECT_EQ(Condition("Ready"), "False NoSocket");
  EXPECT_THAT(object_["status"]["conditions"][0].dump(), HasSubstr("MutatingAdmissionPolicy"));
}

TEST_F(ReconcileTest, EachAgentLearnsOnlyOfItsOwnPodsOfTheNamespace) {
  AddPod("trainer", "r", "elsewhere");
  AddPod("trainer", "");
  const std::map<std::string, Assignment> assignments = {{"n/job", Decide().assignment}};
  const pb::SyncConfiguration sync = ConfigurationFor("r", assignments, {}).syncs().at("n/job");
  ASSERT_THAT(sync.pods(), ElementsAre(Key("rollout-r")));
  EXPECT_FALSE(sync.pods().at("rollout-r").trainer());
  EXPECT_THAT(sync.pods().at("rollout-r").groups(), ElementsAre("default"));
  EXPECT_THAT(ConfigurationFor("idle", assignments, {}).syncs(), IsEmpty());
  EXPECT_THAT(ConfigurationFor("", assignments, {}).syncs(), IsEmpty());
}

TEST_F(ReconcileTest, ANodeWithoutPodsKeepsTheSyncOnlyWhileItIsNeeded) {
  const std::map<std::string, Assignment> assignments = {{"n/job", Decide().assignment}};
  pb::Observation seen;
  pb::SyncState& held = (*seen.mutable_syncs())["n/job"];
  held.set_uid("u");
  EXPECT_THAT(ConfigurationFor("old", assignments, seen).syncs(), IsEmpty());
  held.set_needed(true);
  EXPECT_THAT(ConfigurationFor("old", assignments, seen).syncs().at("n/job").pods(), IsEmpty());
  EXPECT_THAT(ConfigurationFor("old", {}, seen).syncs(), IsEmpty());
  held.set_uid("an earlier resource");
  EXPECT_THAT(ConfigurationFor("old", assignments, seen).syncs(), IsEmpty());
}

TEST_F(ReconcileTest, TheCoordinatorStaysPut) {
  AddPod("trainer", "a");
  observed_.agents["a"] = observed_.agents["r"];
  EXPECT_EQ(Coordinator(), "t");
  pods_.erase(pods_.begin());
  EXPECT_EQ(Coordinator(), "t");
  Silence("t");
  EXPECT_EQ(Coordinator(), "t");
  EXPECT_TRUE(Decide().recheck);
  observed_.agents.erase("t");
  EXPECT_EQ(Decide().assignment.sync.coordinator(), "t@t:1");
  observed_.agents["t"] = {"t:2"};
  EXPECT_EQ(Settle().assignment.sync.coordinator(), "t@t:2");
  observed_.coordinator_lost = true;
  for (const char* node : {"a", "r"}) state(node).set_link_failure("down");
  EXPECT_EQ(Coordinator(), "a");
  EXPECT_EQ(object_["status"]["version"], 3);
}

TEST_F(ReconcileTest, AnOperatorThatReachesNoAgentMovesNothing) {
  Silence("t");
  Silence("r");
  observed_.coordinator_lost = true;
  EXPECT_EQ(Coordinator(), "t");
  EXPECT_THAT(Decide().assignment.nodes, ElementsAre(Key("r"), Key("t")));
}

TEST_F(ReconcileTest, ACoordinatorThatOtherAgentsStillReachIsNotMoved) {
  Silence("t");
  observed_.coordinator_lost = true;
  EXPECT_EQ(Coordinator(), "t");
  state("r").set_link_failure("down");
  EXPECT_EQ(Coordinator(), "r");
}

TEST_F(ReconcileTest, ACoordinatorWithNothingLeftIsLetGo) {
  pods_.clear();
  EXPECT_EQ(Coordinator(), "t");
  roster().Clear();
  EXPECT_EQ(Coordinator(), "");
  EXPECT_THAT(Decide().assignment.nodes, IsEmpty());
}

TEST_F(ReconcileTest, AnEmptyRosterMayBeStaleWhileAnyAgentAdmitsAPod) {
  roster().Clear();
  pods_.erase(pods_.begin());
  EXPECT_EQ(Coordinator(), "t");
  pods_.clear();
  state("r").set_needed(true);
  EXPECT_EQ(Coordinator(), "t");
  state("r").set_needed(false);
  EXPECT_EQ(Coordinator(), "");
}

TEST_F(ReconcileTest, AGenerationIsObservedOnceEveryLiveAgentHasIt) {
  object_["metadata"]["generation"] = 2;
  state("t").set_revision(2);
  EXPECT_FALSE(Settle().status.has_value());
  EXPECT_EQ(Decide().assignment.sync.revision(), 2);
  Silence("r");
  Settle();
  EXPECT_EQ(object_["status"]["observedGeneration"], 2);
}

TEST_F(ReconcileTest, AFaultThatSparesEnoughReplicasOnlyDegrades) {
  AddPod("rollout", "bare");
  EXPECT_EQ(Settle().events.at(0).reason, "NoAgent");
  EXPECT_EQ(Condition("Ready"), "True Current");
  EXPECT_EQ(Condition("Degraded"), "True NoAgent");
  pods_.pop_back();
  state("r").set_link_failure("down");
  EXPECT_EQ(Condition("Degraded"), "True CoordinatorUnreachable");
}

TEST_F(ReconcileTest, AnOlderAgentsRefusalIsShown) {
  state("r").set_refusal("spec has no field \xff");
  EXPECT_EQ(Condition("Ready"), "False SpecRefused");
  EXPECT_THAT(TextAt(FindCondition(object_["status"], "Ready"), "message"), HasSubstr("on node r refuses"));
  EXPECT_FALSE(Decide().status.has_value());
}

TEST_F(ReconcileTest, AFieldOfANewerCrdDoesNotCostThePodsTheirRoles) {
  object_["spec"]["future"] = 1;
  EXPECT_EQ(Condition("Ready"), "False SpecRefused");
  EXPECT_THAT(Decide().assignment.nodes.at("r"), ElementsAre(Key("rollout-r")));
}

TEST_F(ReconcileTest, OneReplicasPassDoesNotHideAnothersFailure) {
  roster().mutable_last_check()->set_version(3);
  EXPECT_EQ(Condition("Verified"), "True Passed");
  replica().set_check_failed(true);
  EXPECT_EQ(Condition("Verified"), "False Failed");
}

TEST_F(ReconcileTest, APodIsCurrentOnlyIfAllItsReplicasAre) {
  *roster().add_replicas() = replica();
  replica().set_stale(true);
  EXPECT_EQ(Decide().gates.at("rollout-r").reason, "Stale");
  roster().mutable_replicas()->SwapElements(0, 1);
  EXPECT_EQ(Decide().gates.at("rollout-r").reason, "Stale");
}

TEST_F(ReconcileTest, EveryStateIsExplainedAndSettlesInOneWrite) {
  const Observed healthy = observed_;
  const Pods all = pods_;
  const Json stored = object_;
  std::mt19937 random(7);
  const auto sometimes = [&] { return random() % 6 == 0; };
  for (int trial = 0; trial < 1000; ++trial) {
    SCOPED_TRACE(trial);
    std::tie(observed_, pods_, object_) = std::tie(healthy, all, stored);
    if (sometimes()) object_.erase("status");
    if (sometimes()) object_["spec"]["rollouts"][0]["minReplicas"] = random() % 3;
    std::erase_if(pods_, [&](const auto&) { return sometimes(); });
    if (sometimes()) AddPod(random() % 2 == 0 ? "trainer" : "rollout", random() % 2 == 0 ? "" : "bare");
    if (sometimes()) roster().clear_last_update();
    if (sometimes()) roster().clear_trainer();
    if (sometimes()) replica().set_stale(true);
    if (sometimes()) replica().set_version(0);
    if (sometimes()) replica().mutable_rank_group()->set_failure("failed");
    if (sometimes()) replica().mutable_rank_group()->set_refusal("refused");
    if (sometimes()) replica().mutable_rank_group()->set_world_size(2);
    if (sometimes()) roster().clear_replicas();
    for (const char* node : {"r", "t"}) {
      if (sometimes()) observed_.agents[node].sync.reset();
      if (sometimes()) Silence(node);
      if (sometimes()) observed_.agents.erase(node);
    }
    EXPECT_NE(Condition("Ready"), "False Unexplained");
    EXPECT_FALSE(Decide().status.has_value());
  }
}

}  // namespace
}  // namespace weightsync
