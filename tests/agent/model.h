#pragma once

#include <gtest/gtest.h>

#include "agent/distribute/fetcher.h"
#include "agent/plan/messages.h"
#include "common/status.h"
#include "tests/agent/layouts.h"

#define ASSERT_OK(status) ASSERT_EQ(status, absl::OkStatus())

namespace weightsync {

inline constexpr uint64_t kTestIncarnation = 77;
inline constexpr uint64_t kTestLane = 5;
inline constexpr uint64_t kTestMember = 3;

// Only a test that has failed waits this long.
inline Wait LongWait() {
  static Interrupt never;
  return {Clock::now() + std::chrono::minutes(1), never};
}

// Whether another thread makes `done` true.
inline bool Eventually(absl::FunctionRef<bool()> done) {
  for (const Wait wait = LongWait(); !done(); wait.interrupt.Sleep(std::chrono::milliseconds(1))) {
    if (Clock::now() > wait.deadline) return false;
  }
  return true;
}

inline bool Says(const absl::Status& status, std::string_view text) {
  return status.message().find({text.data(), text.size()}) != std::string_view::npos;
}

// Vectors of bfloat16, each of them one piece, planned from one trainer rank on the node "trainer" to one
// engine rank. Each version after the first changes one element of every vector.
class TestModel {
 public:
  using Values = std::vector<uint16_t>;

  explicit TestModel(uint32_t pieces, int64_t elements = 4096) : zeros_(elements) {
    std::vector<TestShard> shards;
    for (uint32_t i = 0; i < pieces; ++i) shards.push_back({absl::StrCat("w", 1000 + i), {elements}});
    layout_message_ = LayoutMessage(shards);
    layouts_ = LayoutsOf({shards});
    const plan::TrainerPlan trainer = plan::PlanTrainer(layouts_, {}).value();
    const plan::ReplicaPlan replica = plan::PlanReplica(trainer, layouts_).value();
    sources_[kTestMember] = plan::PlanSources(trainer, layouts_, {&replica})[0];
    pb::CommitRecord commit;
    commit.add_nodes("trainer");
    commit.add_node_of_rank(0);
    engine_plan_ = plan::PlanEngine(replica, 0, commit);
    list_ = std::make_shared<PieceList>(PieceList::Unpack(engine_plan_.parts(0).pieces(), "trainer").value());
  }

  const std::shared_ptr<const Layout>& layout() const { return layouts_[0]; }
  const pb::Layout& layout_message() const { return layout_message_; }
  const google::protobuf::Map<uint64_t, pb::SourcePlan>& sources() const { return sources_; }
  const pb::EnginePlan& engine_plan() const { return engine_plan_; }
  const PieceList& list() const { return *list_; }
  const std::shared_ptr<const PieceList>& shared_list() const { return list_; }

  static View ViewOf(Values& values) {
    return View::Dense(reinterpret_cast<std::byte*>(values.data()), 2, {std::ssize(values)});
  }
  Values At(uint32_t index, uint64_t version) const {
    Values values = zeros_;
    values[0] = index;
    std::fill_n(values.begin() + 1, version, 1);
    return values;
  }
  uint64_t Fingerprint(uint32_t index, Values values) const {
    return kernels::CpuKernels().Fingerprint(ViewOf(values).AsConst(), {0}, list()[index].salt);
  }
  uint64_t Fingerprint(uint32_t index, uint64_t version) const {
    return Fingerprint(index, At(index, version));
  }

  Frame Whole(uint32_t index, uint64_t version) const {
    Values values = At(index, version);
    return store::WholeFrame({list().id(index), 0, Fingerprint(index, version)}, ViewOf(values).AsConst(),
                             delta::Checksummed::kYes);
  }
  Frame Delta(uint32_t index, uint64_t from, uint64_t to) const {
    Values before = At(index, from);
    Values after = At(index, to);
    kernels::Changes changes;
    kernels::CpuKernels().Diff(ViewOf(after).AsConst(), ViewOf(before).AsConst(), std::ssize(after), changes);
    const delta::FrameLabel label{list().id(index), Fingerprint(index, from), Fingerprint(index, to)};
    const auto bytes =
        std::make_shared<std::string>(delta::EncodeSparse(label, std::ssize(after), changes).value_or(""));
    return {delta::CheckFrame(*bytes).value(), *bytes, bytes};
  }
  static void Apply(const std::vector<Frame>& route, Values& values) {
    for (const Frame& frame : route) {
      if (kernels::Changes changes; frame.header.encoding == delta::Encoding::kWhole) {
        delta::WholePayload(frame.bytes).copy(reinterpret_cast<char*>(values.data()), 2 * values.size());
      } else if (delta::DecodeSparse(frame.header, frame.bytes, changes).ok()) {
        kernels::CpuKernels().Patch(ViewOf(values), changes, delta::DirectionOf(frame.header.encoding));
      }
    }
  }
  std::shared_ptr<pb::Manifest> Manifest(uint64_t version) const {
    auto manifest = std::make_shared<pb::Manifest>();
    manifest->set_list(list().key());
    manifest->set_incarnation(kTestIncarnation);
    for (uint32_t i = 0; i < list().size(); ++i) manifest->add_fingerprints(Fingerprint(i, version));
    return manifest;
  }

 private:
  Values zeros_;
  pb::Layout layout_message_;
  plan::Layouts layouts_;
  google::protobuf::Map<uint64_t, pb::SourcePlan> sources_;
  pb::EnginePlan engine_plan_;
  std::shared_ptr<const PieceList> list_;
};

// An engine rank's search for all of a version. It holds the version `held`, unless that is zero.
struct ReaderDouble {
  ReaderDouble(const TestModel& model, uint64_t held, uint64_t version)
      : model(model),
        held(held),
        search{{version, kTestIncarnation},
               kTestLane,
               distribute::Search::Reader::kTakesFrames,
               held == 0,
               LongWait(),
               stats} {
    for (uint32_t i = 0; i < model.list().size(); ++i) {
      requests.push_back({&model.list(), i, i, std::nullopt, model.Fingerprint(i, version)});
      if (held != 0) requests.back().held = model.Fingerprint(i, held);
    }
  }

  absl::Status Get(std::vector<distribute::PieceSource*> sources) {
    return distribute::Fetcher(std::move(sources))
        .Get(search, distribute::PointersTo(requests),
             [&](distribute::PieceRequest& request, distribute::Delivery&& delivery) {
               TestModel::Values values = model.At(request.index, held);
               TestModel::Apply(delivery.frames, values);
               EXPECT_TRUE(values == model.At(request.index, search.version.number));
               bytes += store::SizeOf(delivery.frames);
               ++pieces;
               return on_piece();
             });
  }
  // Whether the source gives the version's fingerprints.
  bool Describe(distribute::PieceSource& source) {
    distribute::ManifestRequest request{&model.list()};
    return distribute::Fetcher({&source}).Describe(search, std::array{&request}).ok() &&
           request.manifest != nullptr &&
           std::ranges::equal(request.manifest->fingerprints(),
                              model.Manifest(search.version.number)->fingerprints());
  }

  const TestModel& model;
  const uint64_t held;
  distribute::FetchStats stats;
  distribute::Search search;
  std::vector<distribute::PieceRequest> requests;
  std::function<absl::Status()> on_piece = [] { return absl::OkStatus(); };
  std::atomic<uint32_t> pieces = 0;
  int64_t bytes = 0;
};

// A source of the pieces below `has`, whole, in any version.
struct SourceDouble final : distribute::PieceSource {
  explicit SourceDouble(const TestModel& model, uint32_t has = UINT32_MAX) : model(model), has(has) {}

  absl::Status Describe(distribute::Search& search,
                        std::span<distribute::ManifestRequest* const> requests) override {
    ++calls;
    for (distribute::ManifestRequest* request : requests)
      request->manifest = model.Manifest(search.version.number);
    return result;
  }
  absl::Status Get(distribute::Search& search, Requests requests, Handler handler) override {
    ++calls;
    for (distribute::PieceRequest* request : requests) {
      if (request->index >= has) continue;
      ++sent;
      distribute::Delivery delivery{
          {model.Whole(request->index, search.version.number)}, {}, remote() ? &address : nullptr};
      tamper(delivery);
      RETURN_IF_ERROR(handler(*request, std::move(delivery)));
    }
    at_end(search);
    return result;
  }
  bool remote() const override { return !address.empty(); }

  const TestModel& model;
  const uint32_t has;
  std::string address;
  absl::Status result;
  std::function<void(distribute::Delivery&)> tamper = [](distribute::Delivery&) {};
  std::function<void(distribute::Search&)> at_end = [](distribute::Search&) {};
  std::atomic<int> calls = 0;
  std::atomic<int> sent = 0;
};

}  // namespace weightsync
