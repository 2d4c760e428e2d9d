#include "agent/distribute/fetcher.h"

#include "common/status.h"

namespace weightsync::distribute {
namespace {

constexpr int kMostTries = 4;

absl::Status Check(const PieceRequest& request, const Delivery& delivery) {
  RETURN_IF_ERROR(delivery.checksums);
  if (!request.target) return CheckError("a piece came without its fingerprint");
  // A loan is judged by what lands in the engine.
  if (delivery.loan) return absl::OkStatus();
  return store::CheckRoute(delivery.frames, *request.list, request.index, request.held, *request.target);
}

bool Answers(const pb::Manifest& manifest, const PieceList& list, const Search& search) {
  return manifest.incarnation() == search.version.incarnation &&
         (std::cmp_equal(manifest.fingerprints_size(), list.size()) ||
          (search.may_defer && manifest.fingerprints().empty()));
}

}  // namespace

absl::Status Fetcher::Describe(Search& search, std::span<ManifestRequest* const> requests) {
  std::vector<ManifestRequest*> open(requests.begin(), requests.end());
  const auto settle = [&] {
    std::erase_if(open, [&](ManifestRequest* request) {
      if (request->manifest != nullptr && !Answers(*request->manifest, *request->list, search))
        request->manifest = nullptr;
      return request->manifest != nullptr;
    });
  };
  settle();
  absl::Status failure;
  for (PieceSource* source : sources_) {
    if (open.empty()) break;
    RETURN_IF_ERROR(search.wait.interrupt.status());
    failure.Update(source->Describe(search, open));
    settle();
  }
  return open.empty() ? absl::OkStatus() : failure;
}

absl::Status Fetcher::Get(Search& search, Requests requests, Handler handler) {
  std::vector<PieceRequest*> open(requests.begin(), requests.end());
  absl::Status handled;
  const auto take = [&](PieceRequest& request, Delivery&& delivery) {
    if (request.done) return absl::OkStatus();
    const absl::Status sound = Check(request, delivery);
    if (sound.ok()) {
      handled = handler(request, std::move(delivery));
      request.done = true;
    } else if (delivery.sender != nullptr) {
      ++search.stats.damaged_frames;
      request.damage = Prefixed("from the agent at " + *delivery.sender, sound);
    }
    return handled;
  };
  absl::Status failure;
  for (PieceSource* source : sources_) {
    for (int tries = 1; !open.empty(); ++tries) {
      RETURN_IF_ERROR(search.wait.interrupt.status());
      const int64_t damaged = search.stats.damaged_frames;
      const absl::Status asked = source->Get(search, open, take);
      RETURN_IF_ERROR(handled);
      const bool broke_off =
          std::erase_if(open, [](PieceRequest* request) { return request->done; }) > 0 && !asked.ok();
      const bool again = source->remote() && (broke_off || search.stats.damaged_frames > damaged);
      if (again && tries < kMostTries && Clock::now() < search.wait.deadline) continue;
      failure.Update(asked);
      break;
    }
  }
  return open.empty() ? absl::OkStatus() : failure;
}

}  // namespace weightsync::distribute
