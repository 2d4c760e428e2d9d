#pragma once

#include <memory>
#include <string>
#include <vector>

#include "agent/transport/rdma/rail.h"
#include "common/clock.h"

namespace weightsync::transport::rdma {

// How many bytes a test read moves.
inline constexpr int64_t kTestBytes = 16;

// The rails that one sync's senders share, or its receivers. The two have their own, so that nothing that is
// received can be read by a peer, and a hung sender costs this node's own readers nothing.
//
// Only closing an endpoint makes sure that a device has done with a buffer. When that is needed the endpoints
// are retired: new links get others, and these close at a quiet moment. For one thread.
class Endpoints {
 public:
  // What a link needs of them.
  struct Purpose {
    Rail::Role role;
    bool required;  // The spec names RDMA. Otherwise they take only spare memory, and the ledger may evict
                    // them.
    std::string local_host;
  };

  // Is held by one link, and by each of its reads in flight.
  struct Reads {
    bool failed = false;
  };

  // What they take from the ledger.
  static int64_t Footprint(const std::vector<Device>& devices);
  // Slow. It fails only if no rail opens.
  static absl::StatusOr<std::unique_ptr<Endpoints>> Open(const Account& account, const Purpose& purpose,
                                                         std::vector<Device> devices);

  bool Serves(const Purpose& purpose) const;
  const std::vector<std::unique_ptr<Rail>>& rails() const { return rails_; }
  std::string provider() const { return rails_[0]->device().provider(); }
  // Why a device has no rail.
  const absl::Status& left_out() const { return left_out_; }
  int64_t evictable_bytes() const;
  // Where a sender keeps kTestBytes random bytes.
  const Bytes& test_page() const { return test_page_; }
  // A page of its own, for a receiver's test reads to land in.
  absl::StatusOr<Bytes> MapTestPage() const;

  // They are to close when no link is busy, and at `latest` even if one is.
  void Retire(Time latest) { close_by_ = std::min(close_by_, latest); }
  // Their link has ended. This retires if any is still in flight at `due`, or has failed: that may have left
  // the connection unusable, and rxm would give it to the next link.
  void AwaitReads(std::shared_ptr<const Reads> reads, Time due, Time latest);
  bool awaits_reads() const { return !abandoned_.empty(); }
  bool ShouldClose(Time now, bool links_busy);
  // When ShouldClose may next change by time alone.
  Time deadline() const;

 private:
  struct Abandoned {
    std::shared_ptr<const Reads> reads;
    Time due;
    Time latest;
  };

  Endpoints(Account account, Purpose purpose) : account_(std::move(account)), purpose_(std::move(purpose)) {}
  absl::Status Charge(const std::vector<Device>& devices);
  void CheckAbandoned(Time now);

  const Account account_;
  const Purpose purpose_;
  int64_t granted_ = 0;
  Grant grant_;
  Bytes test_page_;
  std::vector<std::unique_ptr<Rail>> rails_;  // After the memory, so that they close first.
  absl::Status left_out_;
  std::vector<Abandoned> abandoned_;
  Time close_by_ = Time::max();
};

}  // namespace weightsync::transport::rdma
