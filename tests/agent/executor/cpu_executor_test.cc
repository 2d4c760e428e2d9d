#include "agent/executor/executor.h"
#include "tests/agent/executor/rig.h"

namespace weightsync::executor {
namespace {

class CpuRig final : public Rig {
 public:
  explicit CpuRig(const char* target) : executor_(CreateCpuExecutor(target)) {}

  Executor& executor() override { return *executor_; }

 private:
  const std::unique_ptr<Executor> executor_;
};

std::vector<Backend> CpuBackends() {
  std::vector<Backend> backends;
  for (const char* target : CpuTargets())
    backends.push_back({target, [target] { return std::make_unique<CpuRig>(target); }});
  return backends;
}

INSTANTIATE_TEST_SUITE_P(Cpu, ExecutorTest, testing::ValuesIn(CpuBackends()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace weightsync::executor
