#include "agent/transport/rdma/endpoints.h"

#include <algorithm>
#include <random>

#include "common/text.h"

namespace weightsync::transport::rdma {
namespace {

constexpr char kLedgerOwner[] = "RDMA endpoints";
constexpr int64_t kTestPageBytes = 4096;

}  // namespace

int64_t Endpoints::Footprint(const std::vector<Device>& devices) {
  int64_t bytes = 0;
  for (const Device& device : devices) bytes += Rail::Footprint(device);
  return bytes;
}

absl::StatusOr<std::unique_ptr<Endpoints>> Endpoints::Open(const Account& account, const Purpose& purpose,
                                                           std::vector<Device> devices) {
  if (!purpose.required) RETURN_IF_ERROR(CheckSuitsAuto(devices[0].provider()));
  std::unique_ptr<Endpoints> endpoints(
      new Endpoints(account.For(purpose.required ? Need::kRequired : Need::kCache), purpose));
  RETURN_IF_ERROR(endpoints->Charge(devices));
  for (Device& device : devices) {
    absl::StatusOr<std::unique_ptr<Rail>> rail = Rail::Open(std::move(device), purpose.role);
    endpoints->left_out_.Update(rail.status());
    if (rail.ok()) endpoints->rails_.push_back(*std::move(rail));
  }
  if (endpoints->rails_.empty()) return endpoints->left_out_;
  if (purpose.role == Rail::Role::kIsRead) {
    ASSIGN_OR_RETURN(endpoints->test_page_, endpoints->MapTestPage());
    std::random_device source;
    std::generate_n(endpoints->test_page_.get(), kTestBytes,
                    [&] { return static_cast<std::byte>(source()); });
  }
  return endpoints;
}

absl::Status Endpoints::Charge(const std::vector<Device>& devices) {
  granted_ = Footprint(devices);
  // A refusal by the ledger would count as memory pressure, and Auto can do without.
  if (!purpose_.required && account_.Headroom() < granted_ + kTestPageBytes)
    return BudgetError("RDMA's endpoints need ", HumanBytes(granted_),
                       " of host memory, which the sync cannot spare. Raise its limit, or the agent's.");
  ASSIGN_OR_RETURN(grant_, account_.Acquire(Tag::kTransport, kLedgerOwner, granted_));
  return absl::OkStatus();
}

absl::StatusOr<Bytes> Endpoints::MapTestPage() const {
  return memory::MapArena(account_, Tag::kTransport, kLedgerOwner, kTestPageBytes);
}

int64_t Endpoints::evictable_bytes() const {
  return purpose_.required ? 0 : granted_ + (test_page_ == nullptr ? 0 : kTestPageBytes);
}

bool Endpoints::Serves(const Purpose& purpose) const {
  return close_by_ == Time::max() && purpose.role == purpose_.role && purpose.required == purpose_.required &&
         (!rails_[0]->device().follows_host || purpose.local_host == purpose_.local_host);
}

void Endpoints::AwaitReads(std::shared_ptr<const Reads> reads, Time due, Time latest) {
  abandoned_.push_back({std::move(reads), due, latest});
  CheckAbandoned(Clock::now());
}

void Endpoints::CheckAbandoned(Time now) {
  std::erase_if(abandoned_, [&](const Abandoned& each) {
    const bool finished = each.reads.use_count() == 1;
    const bool broken = each.reads->failed || (!finished && now >= each.due);
    if (broken) Retire(each.latest);
    return finished || broken;
  });
}

bool Endpoints::ShouldClose(Time now, bool links_busy) {
  CheckAbandoned(now);
  return now >= close_by_ || (close_by_ != Time::max() && !links_busy);
}

Time Endpoints::deadline() const {
  Time next = close_by_;
  for (const Abandoned& each : abandoned_) next = std::min(next, each.due);
  return next;
}

}  // namespace weightsync::transport::rdma
