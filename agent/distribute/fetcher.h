#pragma once

#include "agent/distribute/piece_source.h"

namespace weightsync::distribute {

// The search for pieces. It asks each source in turn for what is still missing, and checks all that comes. It
// is a source itself, so searches nest. A source's failure is returned only if something is still missing in
// the end. Used from one thread at a time.
class Fetcher final : public PieceSource {
 public:
  // Null sources are left out.
  explicit Fetcher(std::vector<PieceSource*> sources) : sources_(std::move(sources)) {
    std::erase(sources_, nullptr);
  }

  absl::Status Describe(Search& search, std::span<ManifestRequest* const> requests) override;
  absl::Status Get(Search& search, Requests requests, Handler handler) override;

 private:
  std::vector<PieceSource*> sources_;
};

template <typename Request>
std::vector<Request*> PointersTo(std::vector<Request>& requests) {
  std::vector<Request*> pointers;
  pointers.reserve(requests.size());
  for (Request& request : requests) pointers.push_back(&request);
  return pointers;
}

}  // namespace weightsync::distribute
