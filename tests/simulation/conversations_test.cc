// Holds the client's double to conversations.txt, which describes its own format.

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <cstring>
#include <fstream>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "tests/simulation/client_double.h"
#include "tests/simulation/engine_double.h"
#include "tests/simulation/trainer_double.h"

namespace weightsync::simulation {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::TextFormat;

constexpr Duration kLongestWait = 2s;

struct Line {
  int number;
  std::string verb;
  std::string argument;
};

struct Table {
  std::set<std::string> ignored;
  std::map<std::string, std::vector<Line>> conversations;
};

Table ReadTable() {
  std::vector<Line> lines;
  std::ifstream file(WEIGHTSYNC_CONVERSATIONS);
  std::string text;
  for (int number = 1; std::getline(file, text); ++number) {
    if (text.starts_with(' ')) {
      lines.back().argument += text;
    } else if (!text.empty() && !text.starts_with('#')) {
      const std::pair<std::string, std::string> words = absl::StrSplit(text, absl::MaxSplits(' ', 1));
      lines.push_back({number, words.first, words.second});
    }
  }
  Table table;
  std::map<std::string, std::vector<Line>> definitions;
  std::vector<Line>* block = &definitions[""];
  for (const Line& line : lines) {
    if (line.verb == "ignore") {
      table.ignored = absl::StrSplit(line.argument, ' ');
    } else if (line.verb == "define" || line.verb == "conversation") {
      block = &(line.verb == "define" ? definitions : table.conversations)[line.argument];
    } else if (line.verb == "use") {
      std::ranges::copy(definitions.at(line.argument), std::back_inserter(*block));
    } else {
      block->push_back(line);
    }
  }
  return table;
}

// Clears the ignored fields of `actual` that `expected` does not set.
void ClearIgnored(Message& actual, const Message& expected, const std::set<std::string>& ignored) {
  const google::protobuf::Reflection& reflection = *actual.GetReflection();
  std::vector<const FieldDescriptor*> present;
  std::vector<const FieldDescriptor*> wanted;
  reflection.ListFields(actual, &present);
  reflection.ListFields(expected, &wanted);
  for (const FieldDescriptor* field : present) {
    const bool nested = field->message_type() != nullptr;
    if (std::ranges::count(wanted, field) == 0) {
      if (ignored.contains(field->name())) reflection.ClearField(&actual, field);
    } else if (nested && !field->is_repeated()) {
      ClearIgnored(*reflection.MutableMessage(&actual, field), reflection.GetMessage(expected, field),
                   ignored);
    } else if (nested) {
      const int count = std::min(reflection.FieldSize(actual, field), reflection.FieldSize(expected, field));
      for (int i = 0; i < count; ++i) {
        ClearIgnored(*reflection.MutableRepeatedMessage(&actual, field, i),
                     reflection.GetRepeatedMessage(expected, field, i), ignored);
      }
    }
  }
}

const std::shared_ptr<Slots>& TheWindow() {
  static const auto window = std::make_shared<Slots>();
  return window;
}

// The agent's end of the rank's connections.
class ScriptedAgent {
 public:
  std::shared_ptr<SocketDouble> Dial() {
    const auto& socket = waiting_.emplace_back(std::make_shared<SocketDouble>());
    dialled_.Notify();
    return socket;
  }
  bool all_accepted() const { return waiting_.empty(); }

  // Takes the next connection, up to its join.
  void Accept() {
    ASSERT_TRUE(dialled_.Await([this] { return !waiting_.empty(); }, Now() + kLongestWait));
    socket_ = waiting_.front();
    waiting_.pop_front();
    ASSERT_TRUE(Receive().has_hello());
    pb::ToRank welcome;
    welcome.mutable_welcome();
    Send(welcome);
  }

  // Empty if none comes.
  pb::ToAgent Receive() {
    pb::ToAgent message;
    uint32_t length = 0;
    if (!socket_->AwaitBytes(Now() + kLongestWait) || socket_->Read(&length, sizeof(length)) == 0)
      return message;
    std::string bytes(length, '\0');
    socket_->Read(bytes.data(), length);
    EXPECT_TRUE(message.ParseFromString(bytes));
    return message;
  }

  void Send(const pb::ToRank& message) {
    // The socket's double takes one message at a time, and skips its length.
    socket_->Write(std::string(sizeof(uint32_t), '\0') + message.SerializeAsString(),
                   message.has_joined() ? std::optional(0) : std::nullopt);
  }

  void SendWrite(uint32_t shard, uint16_t value) {
    constexpr int64_t kListBytes = list::StepBytes(2);
    constexpr int64_t kData = list::Aligned(list::Aligned(kListBytes) + sizeof(list::Result));
    const list::Step step{.op = list::Op::kWrite,
                          .axes = 2,
                          .type = list::Type::kBfloat16,
                          .width = sizeof(value),
                          .shard = shard,
                          .data = kData};
    const std::array<list::Axis, 2> axes = {{{0, kRows, 0, kColumns}, {0, kColumns, 0, 1}}};
    Tensor values;
    values.fill(value);
    std::byte* const slot = TheWindow()->slots[0].data();
    std::memcpy(slot, &step, sizeof(step));
    std::memcpy(slot + sizeof(step), &axes, sizeof(axes));
    std::memcpy(slot + kData, &values, sizeof(values));
    pb::ToRank message;
    message.mutable_batch()->set_list_bytes(kListBytes);
    message.mutable_batch()->set_writes(true);
    Send(message);
  }

  void HangUp() {
    if (socket_ != nullptr) socket_->Shutdown();
  }

 private:
  std::deque<std::shared_ptr<SocketDouble>> waiting_;
  std::shared_ptr<SocketDouble> socket_;
  Signal dialled_;
};

// The double, on a thread of its own, so that the script can answer its calls.
class RunningRank {
 public:
  RunningRank(ScriptedAgent& agent, std::unique_ptr<RoleDouble> role)
      : role_(std::move(role)),
        client_({.dial = [&agent] { return agent.Dial(); }, .on_end = [](uint64_t) {}}, {}, *role_),
        thread_(Scheduler::current()->Spawn(*Scheduler::current()->running()->process, [this] { Run(); })) {}
  ~RunningRank() {
    stopping_ = true;
    client_.Kill();
    changed_.Notify();
    Scheduler::current()->Join(thread_);
  }

  EngineDouble& engine() { return dynamic_cast<EngineDouble&>(*role_); }

  void Begin(const pb::Call& call) {
    calls_.push_back(call);
    changed_.Notify();
  }

  absl::Status AwaitResult() {
    if (!changed_.Await([this] { return !results_.empty(); }, Now() + kLongestWait))
      return absl::UnknownError("the call has not ended.");
    absl::Status result = results_.front();
    results_.pop_front();
    return result;
  }

 private:
  void Run() {
    client_.Rejoin();
    End(client_.connections() == 1 ? absl::OkStatus() : absl::UnknownError("it has not joined."));
    while (!stopping_) {
      if (!changed_.Await([this] { return stopping_ || !calls_.empty(); },
                          Now() + ClientDouble::kRejoinEvery))
        client_.Rejoin();
      if (calls_.empty()) continue;
      const pb::Call call = calls_.front();
      calls_.pop_front();
      End(client_.Call(call, call.kind() == pb::Call::SERVE ? Now() : Time::max()).status());
    }
  }

  void End(const absl::Status& result) {
    results_.push_back(result);
    changed_.Notify();
  }

  const std::unique_ptr<RoleDouble> role_;
  ClientDouble client_;
  std::deque<pb::Call> calls_;
  std::deque<absl::Status> results_;
  bool stopping_ = false;
  Signal changed_;
  Thread& thread_;
};

std::unique_ptr<RoleDouble> MakeRole(const Line& line) {
  const Sharding whole{Sharding::Cut::kNone, 1};
  if (line.verb == "trainer") return std::make_unique<TrainerDouble>(whole, Weights());
  auto target = Target::kInPlace;
  while (!line.argument.starts_with(NameOf(target)))
    target = static_cast<Target>(static_cast<int>(target) + 1);
  return std::make_unique<EngineDouble>(whole, Weights(), target, line.argument.ends_with(" hook"));
}

std::vector<int> Numbers(const std::string& text) {
  std::vector<int> numbers;
  for (const absl::string_view word : absl::StrSplit(text, ' ', absl::SkipEmpty()))
    numbers.push_back(std::stoi(std::string(word)));
  return numbers;
}

class Conversation {
 public:
  explicit Conversation(const Table& table) : table_(table) {}

  void Play(const Line& line) {
    const auto& [number, verb, argument] = line;
    if (pb::Call::Kind kind{}; pb::Call::Kind_Parse(absl::AsciiStrToUpper(verb), &kind)) {
      pb::Call call;
      call.set_kind(kind);
      for (const int value : Numbers(argument))
        kind == pb::Call::PUBLISH ? call.set_step(value) : call.set_version(value);
      rank_->Begin(call);
    } else if (verb == "trainer" || verb == "engine") {
      rank_ = std::make_unique<RunningRank>(agent_, MakeRole(line));
    } else if (verb == "raise_in") {
      rank_->engine().FailNext(argument == "load" ? EngineDouble::Failure::kInWriteOrLoad
                                                  : EngineDouble::Failure::kInAfterUpdate);
    } else if (verb == "expect") {
      Expect(argument);
    } else if (verb == "send") {
      pb::ToRank message;
      ASSERT_TRUE(TextFormat::ParseFromString(argument, &message));
      agent_.Send(message);
    } else if (verb == "write") {
      agent_.SendWrite(Numbers(argument).at(0), Numbers(argument).at(1));
    } else if (verb == "hang_up") {
      agent_.HangUp();
    } else if (verb == "returns" || verb == "raises") {
      const absl::Status result = rank_->AwaitResult();
      ASSERT_FALSE(absl::IsUnknown(result)) << result;
      const std::string kind = pb::Failure::Kind_Name(ToFailure(result).kind());
      EXPECT_EQ(result.ok() ? "" : absl::IsInternal(result) ? "OWN" : kind, argument) << result;
    } else if (verb == "holds") {
      for (int tensor = 0; tensor < kTensors; ++tensor)
        EXPECT_THAT(rank_->engine().weights()[tensor], testing::Each(Numbers(argument).at(tensor)));
    } else {
      ASSERT_EQ(verb, "adapter_has");
      EXPECT_THAT(rank_->engine().adapter_config(), testing::HasSubstr(argument));
    }
  }

  bool all_accepted() const { return agent_.all_accepted(); }

 private:
  void Expect(const std::string& text) {
    pb::ToAgent expected;
    ASSERT_TRUE(TextFormat::ParseFromString(text, &expected));
    if (expected.has_join()) {
      ASSERT_NO_FATAL_FAILURE(agent_.Accept());
    }
    pb::ToAgent actual = agent_.Receive();
    if (actual.has_join()) tokens_.insert(actual.join().token());
    EXPECT_EQ(tokens_.size(), 1);
    ClearIgnored(actual, expected, table_.ignored);
    EXPECT_EQ(actual.ShortDebugString(), expected.ShortDebugString());
  }

  const Table& table_;
  ScriptedAgent agent_;
  std::unique_ptr<RunningRank> rank_;
  std::set<uint64_t> tokens_;
};

void PlayAll(const Table& table, const std::vector<Line>& lines, const std::string& name) {
  Conversation conversation(table);
  for (const Line& line : lines) {
    SCOPED_TRACE(absl::StrCat(name, ": conversations.txt:", line.number));
    conversation.Play(line);
    if (testing::Test::HasFailure()) return;
  }
  EXPECT_TRUE(conversation.all_accepted()) << name << ": the rank connected unasked.";
}

TEST(ClientDouble, HoldsEveryConversationAsTheRealClientDoes) {
  const Table table = ReadTable();
  ASSERT_FALSE(table.conversations.empty());
  for (const auto& conversation : table.conversations) {
    Scheduler scheduler(1);
    scheduler.Spawn(scheduler.AddProcess("test"),
                    [&] { PlayAll(table, conversation.second, conversation.first); });
    scheduler.Run();
    if (HasFailure()) return;
  }
}

}  // namespace

// In the simulation, the agent makes the windows.
std::shared_ptr<Slots> Slots::Map(int) { return TheWindow(); }

}  // namespace weightsync::simulation
