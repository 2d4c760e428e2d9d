#include "agent/plan/piece_list.h"

#include <google/protobuf/io/coded_stream.h>

#include <bit>
#include <numeric>

#include "common/protocol.h"
#include "common/status.h"

namespace weightsync::plan {
namespace {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

// A piece's first byte has its axes less one in the lowest three bits, and then the logarithm of its width.
constexpr uint32_t kWidthShift = 3;
constexpr uint32_t kNewBlock = 1 << 5;
constexpr uint32_t kNewSalt = 1 << 6;
static_assert(kMaxAxes == 1 << kWidthShift);

}  // namespace

void PiecePacker::Add(const Piece& piece) {
  const bool new_block = std::exchange(block_, piece.block) != piece.block;
  const bool new_salt = std::exchange(salt_, piece.salt) != piece.salt;
  uint8_t packed[1 + 2 * sizeof(uint64_t) + 2 * kMaxAxes * 5];
  uint8_t* end = packed;
  *end++ = (piece.box.extent.size() - 1) | std::countr_zero<unsigned>(piece.width) << kWidthShift |
           (new_block ? kNewBlock : 0) | (new_salt ? kNewSalt : 0);
  if (new_block) end = CodedOutputStream::WriteLittleEndian64ToArray(block_, end);
  if (new_salt) end = CodedOutputStream::WriteLittleEndian64ToArray(salt_, end);
  for (const Dims* dims : {&piece.box.offset, &piece.box.extent}) {
    for (const int64_t number : *dims) end = CodedOutputStream::WriteVarint32ToArray(number, end);
  }
  bytes_.append(reinterpret_cast<const char*>(packed), end - packed);
}

int64_t MostPackedBytes(const Dims& shape) {
  size_t bytes = 1 + sizeof(uint64_t);
  for (const int64_t length : shape) bytes += 2 * CodedOutputStream::VarintSize64(length);
  return static_cast<int64_t>(bytes);
}

absl::StatusOr<PieceList> PieceList::Unpack(const std::string& bytes, std::string source) {
  PieceList list;
  list.key_ = KeyOf(bytes, source);
  list.source_ = std::move(source);
  CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes.data()), static_cast<int>(bytes.size()));
  Piece piece{};
  for (uint32_t head = 0; in.ReadVarint32(&head);) {
    const uint8_t axes = head % kMaxAxes + 1;
    const uint8_t width = 1 << (head >> kWidthShift) % 4;
    const auto box = static_cast<uint32_t>(list.numbers_.size());
    bool sound = ((head & kNewBlock) == 0 || in.ReadLittleEndian64(&piece.block)) &&
                 ((head & kNewSalt) == 0 || in.ReadLittleEndian64(&piece.salt));
    for (Dims* dims : {&piece.box.offset, &piece.box.extent}) {
      dims->resize(axes);
      for (int64_t& number : *dims) {
        sound &= in.ReadVarint32(&list.numbers_.emplace_back());
        number = list.numbers_.back();
      }
    }
    int64_t size = width;
    for (int axis = 0; axis < axes && sound; ++axis) {
      size *= piece.box.extent[axis];
      sound = size > 0 && size <= kBlockBytes &&
              piece.box.offset[axis] + piece.box.extent[axis] <= kMaxAxisLength;
    }
    if (!sound) return Unavailable("a list of pieces is malformed.");
    list.bytes_ += size;
    list.rows_.push_back(
        {PieceId(piece.block, piece.box, piece.salt), piece.block, piece.salt, box, axes, width});
  }
  list.rows_.shrink_to_fit();
  list.numbers_.shrink_to_fit();
  return list;
}

std::string PieceList::Pack() const {
  PiecePacker packer;
  for (uint32_t i = 0; i < size(); ++i) packer.Add((*this)[i]);
  return packer.Take();
}

Piece PieceList::operator[](uint32_t index) const {
  const Row& row = rows_[index];
  const uint32_t* const offset = numbers_.data() + row.box;
  const uint32_t* const extent = offset + row.axes;
  return {row.block, {Dims(offset, extent), Dims(extent, extent + row.axes)}, row.salt, row.width, row.id};
}

int64_t PieceList::elements(uint32_t index) const {
  const uint32_t* const extent = numbers_.data() + rows_[index].box + rows_[index].axes;
  return std::accumulate(extent, extent + rows_[index].axes, int64_t{1}, std::multiplies());
}

}  // namespace weightsync::plan
