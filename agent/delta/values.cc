#include "agent/delta/values.h"

#include "agent/delta/plane.h"
#include "agent/kernels/elements.h"

namespace weightsync {

void AppendValues(const Changes& changes, std::vector<uint8_t>& scratch, std::string& frame) {
  uint8_t* const plane = GrowTo(scratch, changes.count);
  for (int byte = 0; byte < changes.width; ++byte) {
    for (int64_t i = 0; i < changes.count; ++i)
      plane[i] = static_cast<uint8_t>(changes.differences[i * changes.width + byte]);
    AppendPlane({plane, static_cast<size_t>(changes.count)}, frame);
  }
}

absl::Status TakeValues(std::string_view& in, int64_t count, std::vector<uint8_t>& scratch,
                        Changes& changes) {
  for (int byte = 0; byte < changes.width; ++byte) {
    const absl::StatusOr<Plane> plane = TakePlane(in, count, scratch);
    if (!plane.ok()) return plane.status();
    if (std::ssize(*plane) != count) return absl::DataLossError("is too short");
    std::byte* const values = GrowTo(changes.differences, count * changes.width);
    for (int64_t i = 0; i < count; ++i) values[i * changes.width + byte] = std::byte{(*plane)[i]};
  }
  return absl::OkStatus();
}

}  // namespace weightsync
