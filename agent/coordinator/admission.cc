#include "agent/coordinator/admission.h"

#include "absl/strings/escaping.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::coordinator {

void CompleteJoin(const Spec& spec, pb::Join& join) {
  if (join.role() == pb::Join::TRAINER) return;
  if (join.group().empty()) join.set_group(spec.groups.size() == 1 ? spec.groups[0].name : "default");
  if (!join.replica().empty() || join.world_size() != 1) return;
  // A pod may hold several, but few enough for a shorter number.
  constexpr size_t kSuffixBytes = 9;
  join.set_replica(join.pod_name().empty()
                       ? absl::StrCat("replica-", absl::Hex(join.token(), absl::kZeroPad16))
                       : absl::StrCat(join.pod_name().substr(0, kMaxName - kSuffixBytes), "-",
                                      absl::Hex(static_cast<uint32_t>(join.token()), absl::kZeroPad8)));
}

absl::Status CheckJoin(const Spec& spec, const pb::Join& join) {
  if (join.world_size() > kMaxWorldSize || join.rank() >= join.world_size()) {
    return SpecError("rank ", join.rank(), " of ", join.world_size(),
                     " is impossible: rank must be below world_size, which is at most ", kMaxWorldSize, ".");
  }
  if (join.seen() > kMaxVersion) return SpecError("version ", join.seen(), " is impossible.");
  if (join.role() == pb::Join::TRAINER) {
    if (spec.detector == Spec::Detector::kAdamW && !join.optimizer())
      return SpecError("spec.transfer.detector is AdamW, and ", RankName(join), " passed no optimizer=.");
    // A plain module may be what DDP or Megatron wraps, but sharding would show in it.
    const bool implied = spec.strategy.empty() && spec.backend == Spec::Backend::kVerl;
    const std::string strategy = implied ? "fsdp2" : spec.strategy;
    const bool unknown = join.strategy().empty() ||
                         (join.strategy() == "plain" && (strategy == "ddp" || strategy == "megatron"));
    if (strategy.empty() || unknown || join.strategy() == strategy) return absl::OkStatus();
    return SpecError(implied ? "verl is supported with FSDP2 only" : "spec.trainer.strategy is " + strategy,
                     ", and ", RankName(join), " gave a ",
                     absl::CHexEscape(join.strategy().substr(0, kMaxName)), " module.");
  }
  if (join.replica().size() > kMaxName || join.group().size() > kMaxName)
    return SpecError("the name of a group or a replica may have at most ", kMaxName, " bytes.");
  if (join.replica().empty()) {
    return SpecError("a replica of ", join.world_size(),
                     " ranks needs a name. Pass the same replica= on each of them, ",
                     "or rank=0 and world_size=1 if this process is a replica by itself.");
  }
  std::vector<std::string> groups;
  for (const Spec::Group& group : spec.groups) {
    if (group.name == join.group()) return absl::OkStatus();
    groups.push_back(Quoted(group.name));
  }
  return SpecError("spec.rollouts has no group ", Quoted(join.group()), ". Pass group= with one of ",
                   Listed(groups), ".");
}

Duration CheckPatience(const pb::CheckRequest& request, const Spec& spec) {
  const absl::Duration asked = absl::Seconds(request.timeout_seconds());
  return request.timeout_seconds() > 0 ? absl::ToChronoNanoseconds(std::min(asked, absl::Hours(720)))
                                       : spec.timeout;
}

std::string RankName(const pb::Join& join) {
  if (join.role() == pb::Join::TRAINER) return absl::StrCat("trainer rank ", join.rank());
  return absl::StrCat("rank ", join.rank(), " of replica ", Quoted(join.group() + "/" + join.replica()));
}

}  // namespace weightsync::coordinator
