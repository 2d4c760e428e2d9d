// Row S10. Takes a real Coordinator through a sync's first version, with layouts and no weights. The time is
// all that the coordinator's agent would spend: parsing what the ranks send, planning, and serializing every
// directive. The peak is the whole process's, with no directive taken from the queue until a stage has ended.

#include <CLI/CLI.hpp>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/container/flat_hash_set.h"
#include "agent/coordinator/coordinator.h"
#include "agent/plan/layout.h"
#include "agent/plan/piece_list.h"
#include "bench/plan_model.h"

namespace weightsync::bench {
namespace {

constexpr int kRanksPerNode = 8;

struct Scenario {
  Model model;
  Sharding trainer{.ranks = 256, .stages = 8, .tensor = 4, .expert_groups = 32, .expert_tensor = 1};
  Sharding engine{.ranks = 128, .stages = 1, .tensor = 8, .expert_groups = 128, .expert_tensor = 1};
  int replicas = 1;
};

void Require(bool condition, const std::string& complaint) {
  if (!condition) throw std::runtime_error(complaint);
}

PieceList Unpack(const std::string& packed) {
  absl::StatusOr<PieceList> list = PieceList::Unpack(packed);
  Require(list.ok(), std::string(list.status().message()));
  return *std::move(list);
}

// Not from getrusage, whose peak includes that of the process that started this one.
int64_t PeakBytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  int64_t kibibytes = 0;
  Require(!(status >> kibibytes).fail(), "/proc/self/status has no VmHWM.");
  return kibibytes * 1024;
}

// Plays every node. What it is sent is checked against the layouts, outside the timing.
class Rehearsal {
 public:
  explicit Rehearsal(const Scenario& scenario) : scenario_(scenario) {}

  nlohmann::json Run() {
    Join(scenario_.trainer, "");
    for (int replica = 0; replica < scenario_.replicas; ++replica)
      Join(scenario_.engine, std::to_string(replica));
    Drain();
    const double join_seconds = seconds_;
    Update();
    const double first_seconds = seconds_;
    Require(published_ == parameters_, "the trainer's blocks do not add up to the model.");
    for (const Rank& rank : ranks_)
      Require(rank.unplanned == 0, "a rank's pieces do not add up to its shards.");
    Update();

    return {{"seconds", first_seconds},
            {"join_seconds", join_seconds},
            {"next_version_seconds", seconds_ - first_seconds},
            {"peak_bytes", PeakBytes()},
            {"parameters", parameters_},
            {"tensors", names_.size()},
            {"shards", shards_},
            {"blocks", blocks_},
            {"pieces", pieces_},
            {"most_sent_bytes", Most(sent_)},
            {"most_received_bytes", Most(received_)},
            {"most_rank_pieces", most_rank_pieces_},
            {"largest_join_bytes", largest_event_},
            {"largest_source_plan_bytes", largest_open_},
            {"largest_engine_plan_bytes", largest_round_},
            {"plan_bytes", plan_bytes_}};
  }

 private:
  // Its member's number is one more than its index.
  struct Rank {
    coordinator::ConnectionId node;
    int64_t unplanned = 0;  // Elements of an engine's shards.
    uint64_t plan_key = 0;
    uint64_t version = 0;
  };

  template <typename Work>
  void Timed(const Work& work) {
    const Time start = Clock::now();
    work();
    seconds_ += Seconds(Clock::now() - start);
  }

  void Send(size_t index, pb::Event event) {
    event.set_member(index + 1);
    event.set_sequence(version_);
    event.set_plan_key(ranks_[index].plan_key);
    const std::string bytes = event.SerializeAsString();
    largest_event_ = std::max(largest_event_, bytes.size());
    Timed([&] {
      pb::Event received;
      received.ParseFromString(bytes);
      coordinator_.Handle(ranks_[index].node, received, Time());
    });
  }

  // The trainer has no name.
  void Join(const Sharding& sharding, const std::string& replica) {
    for (int rank = 0; rank < sharding.ranks; ++rank) {
      if (rank % kRanksPerNode == 0) {
        pb::NodeHello hello;
        hello.set_node(absl::StrCat("node-", ++nodes_, ":7700"));
        Timed([&] { coordinator_.Attach(nodes_, hello, Time()); });
      }
      pb::Event event;
      pb::Join& join = *event.mutable_join();
      join.set_role(replica.empty() ? pb::Join::TRAINER : pb::Join::ENGINE);
      join.set_rank(rank);
      join.set_world_size(sharding.ranks);
      join.set_group("default");
      join.set_replica(replica);
      *join.mutable_layout() = LayoutOf(scenario_.model, sharding, rank);
      Rank& joined = ranks_.emplace_back(Rank{nodes_});
      for (const pb::Shard& shard : join.layout().shards()) {
        if (names_.insert(shard.name()).second) parameters_ += Product(ToDims(shard.shape()));
        if (!replica.empty()) joined.unplanned += Product(ToDims(shard.extent()));
        ++shards_;
      }
      Send(ranks_.size() - 1, std::move(event));
    }
  }

  void Update() {
    ++version_;
    const size_t trainers = scenario_.trainer.ranks;
    pb::Event publish;
    publish.mutable_call()->set_kind(pb::Call::PUBLISH);
    publish.mutable_call()->set_publishes(version_);
    pb::Event update;
    update.mutable_call()->set_kind(pb::Call::UPDATE);
    pb::Event done;
    done.mutable_done();
    for (const pb::Event& event : {publish, done}) Stage(0, trainers, event);
    for (const pb::Event& event : {update, done, done}) Stage(trainers, ranks_.size(), event);
    for (const Rank& rank : ranks_) Require(rank.version == version_, "a rank's call did not return.");
  }

  void Stage(size_t begin, size_t end, const pb::Event& event) {
    for (size_t index = begin; index < end; ++index) Send(index, event);
    Drain();
  }

  void Drain() {
    while (!queue_.empty()) {
      std::string bytes;
      Timed([&] {
        queue_.front().SerializeToString(&bytes);
        queue_.pop_front();
      });
      google::protobuf::Arena arena;
      pb::Directive& directive = *google::protobuf::Arena::CreateMessage<pb::Directive>(&arena);
      Require(directive.ParseFromString(bytes), "a directive is malformed.");
      Receive(directive, bytes.size());
    }
  }

  void Receive(const pb::Directive& directive, size_t bytes) {
    Require(!directive.has_evict(), directive.evict().message());
    Require(!directive.outcome().has_failure(), directive.outcome().failure().message());
    if (directive.has_outcome()) ranks_[directive.member() - 1].version = directive.outcome().version();
    if (directive.has_open()) largest_open_ = std::max(largest_open_, bytes);
    if (!directive.open().sources().empty() || directive.round().has_plan()) plan_bytes_ += bytes;
    for (const auto& [member, plan] : directive.open().sources()) {
      const PieceList blocks = Unpack(plan.blocks());
      blocks_ += blocks.size();
      for (uint32_t i = 0; i < blocks.size(); ++i) published_ += blocks.elements(i);
    }
    if (!directive.has_round()) return;
    largest_round_ = std::max(largest_round_, bytes);
    Rank& rank = ranks_[directive.member() - 1];
    rank.plan_key = directive.round().plan_key();
    if (std::exchange(counted_node_, rank.node) != rank.node) counted_.clear();
    int64_t pieces = 0;
    for (const pb::EnginePlan::Part& part : directive.round().plan().parts()) {
      const PieceList list = Unpack(part.pieces());
      pieces += list.size();
      int64_t entering = 0;
      for (uint32_t i = 0; i < list.size(); ++i) {
        rank.unplanned -= list.elements(i);
        if (counted_.insert(list.id(i)).second) entering += list.width(i) * list.elements(i);
      }
      sent_[part.source()] += entering;
      received_[rank.node] += entering;
    }
    pieces_ += pieces;
    most_rank_pieces_ = std::max(most_rank_pieces_, pieces);
  }

  static int64_t Most(const auto& by_node) {
    int64_t most = 0;
    for (const auto& [node, bytes] : by_node) most = std::max(most, bytes);
    return most;
  }

  const Scenario scenario_;
  std::deque<pb::Directive> queue_;
  coordinator::Coordinator coordinator_{
      Spec(), 1,
      [this](coordinator::ConnectionId, pb::Directive directive) { queue_.push_back(std::move(directive)); }};
  std::vector<Rank> ranks_;
  coordinator::ConnectionId nodes_ = 0;
  uint64_t version_ = 0;
  double seconds_ = 0;

  absl::flat_hash_set<std::string> names_;
  int64_t parameters_ = 0;
  int64_t shards_ = 0;
  int64_t blocks_ = 0;
  int64_t published_ = 0;
  int64_t pieces_ = 0;
  int64_t most_rank_pieces_ = 0;
  // The bytes of a full update. A piece enters a node once, and none is counted as relayed.
  std::map<std::string, int64_t> sent_;
  std::map<coordinator::ConnectionId, int64_t> received_;
  coordinator::ConnectionId counted_node_ = 0;
  absl::flat_hash_set<uint64_t> counted_;
  size_t largest_event_ = 0;
  size_t largest_open_ = 0;
  size_t largest_round_ = 0;
  size_t plan_bytes_ = 0;  // Of all the directives that carry a plan.
};

void AddOptions(CLI::App& app, const std::string& side, Sharding& sharding) {
  const auto add = [&](const char* name, int& value, const char* help) {
    app.add_option(absl::StrCat("--", side, "-", name), value, help)->check(CLI::Range(1, 1 << 16));
  };
  add("ranks", sharding.ranks, "The world size");
  add("pp", sharding.stages, "Pipeline stages");
  add("tp", sharding.tensor, "Ways to cut what is not an expert");
  add("ep", sharding.expert_groups, "Groups of ranks that experts are dealt among");
  add("etp", sharding.expert_tensor, "Ways to cut each expert");
}

int Main(int argc, char** argv) {
  Scenario scenario;
  CLI::App app("Times the planning of a 1T-parameter MoE, and prints one line of JSON.", "plan");
  app.option_defaults()->always_capture_default();
  app.add_option("--layers", scenario.model.layers)->check(CLI::Range(1, 1 << 16));
  app.add_option("--dense-layers", scenario.model.dense_layers)->check(CLI::Range(0, 1 << 16));
  app.add_option("--heads", scenario.model.heads)->check(CLI::Range(1, 1 << 16));
  app.add_option("--vocabulary", scenario.model.vocabulary)->check(CLI::Range(1, 1 << 24));
  app.add_option("--experts", scenario.model.experts)->check(CLI::Range(1, 1 << 16));
  app.add_option("--replicas", scenario.replicas)->check(CLI::Range(1, 1 << 16));
  AddOptions(app, "trainer", scenario.trainer);
  app.add_flag("--trainer-fsdp", scenario.trainer.fsdp,
               "Cut every tensor among all ranks, and in no other way");
  AddOptions(app, "engine", scenario.engine);
  CLI11_PARSE(app, argc, argv);
  for (const Sharding& sharding : {scenario.trainer, scenario.engine})
    Require(sharding.fsdp || sharding.ranks % sharding.stages == 0, "the stages must divide the ranks.");
  std::cout << Rehearsal(scenario).Run() << "\n";
  return 0;
}

}  // namespace
}  // namespace weightsync::bench

int main(int argc, char** argv) {
  try {
    return weightsync::bench::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
