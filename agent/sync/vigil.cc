#include "agent/sync/vigil.h"

#include <atomic>
#include <thread>

#include "common/status.h"

namespace weightsync {
namespace {

// Ends one stream once it has been silent. The time that its handler takes does not count.
class Vigil {
 public:
  Vigil(const std::string& address, Duration patience, const Wait& wait)
      : deadline_(wait.deadline),
        watch_(wait.interrupt, [this](const absl::Status& cause) { end_.Raise(cause); }),
        thread_([this, &address, patience] {
          while (end_.Sleep(patience / 4)) {
            if (Clock::now() - patience > heard_.load())
              end_.Raise(Timeout("the agent at ", address, " was silent for ", ToString(patience), "."));
          }
        }) {}
  ~Vigil() { end_.Raise(absl::CancelledError()); }

  Wait wait() { return {deadline_, end_}; }
  ParcelHandler Watched(const ParcelHandler& handler) {
    return [this, &handler](pb::Parcel&& parcel, const Cargo& cargo) {
      heard_ = Time::max();
      absl::Status handled = handler(std::move(parcel), cargo);
      heard_ = Clock::now();
      return handled;
    };
  }

 private:
  const Time deadline_;
  std::atomic<Time> heard_ = Clock::now();
  Interrupt end_;
  const Interrupt::Watch watch_;
  const std::jthread thread_;
};

class RelaySupplier final : public Supplier {
 public:
  RelaySupplier(std::shared_ptr<Supplier> node, std::string address, Duration patience)
      : node_(std::move(node)), address_(std::move(address)), patience_(patience) {}

  absl::StatusOr<pb::Description> Describe(const pb::DescribeRequest& request, const Wait& wait) override {
    return node_->Describe(Relayed(request),
                           {std::min(wait.deadline, Clock::now() + patience_), wait.interrupt});
  }
  absl::Status Fetch(const pb::FetchRequest& request, Gpu* berth, const Wait& wait,
                     const ParcelHandler& handler) override {
    Vigil vigil(address_, patience_, wait);
    return node_->Fetch(Relayed(request), berth, vigil.wait(), vigil.Watched(handler));
  }
  absl::Status Feed(const pb::FeedRequest& request, const Wait& wait, const ParcelHandler& handler) override {
    Vigil vigil(address_, patience_, wait);
    return node_->Feed(Relayed(request), vigil.wait(), vigil.Watched(handler));
  }

 private:
  template <typename Request>
  static Request Relayed(Request request) {
    request.set_relayed(true);
    return request;
  }

  const std::shared_ptr<Supplier> node_;
  const std::string address_;
  const Duration patience_;
};

}  // namespace

std::shared_ptr<Supplier> AsRelay(std::shared_ptr<Supplier> node, std::string address, Duration patience) {
  return std::make_shared<RelaySupplier>(std::move(node), std::move(address), patience);
}

}  // namespace weightsync
