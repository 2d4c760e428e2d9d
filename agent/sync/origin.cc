#include "agent/sync/origin.h"

#include <deque>

#include "agent/delta/frame.h"
#include "agent/sync/parcels.h"

namespace weightsync {
namespace {

// The copies that have been written, newest first.
std::vector<const BlockCopies::Copy*> Written(const BlockCopies& copies)
    ABSL_SHARED_LOCKS_REQUIRED(copies.mutex) {
  std::vector<const BlockCopies::Copy*> written;
  if (copies.current.version != 0) written.push_back(&copies.current);
  for (auto copy = copies.kept.rbegin(); copy != copies.kept.rend(); ++copy) written.push_back(&*copy);
  return written;
}

ParcelHandler Gauged(const ParcelHandler& handler, LinkGauge& gauge) {
  return [&](pb::Parcel&& parcel, const Cargo& cargo) {
    int64_t whole = 0;
    for (const pb::Delivery& delivery : parcel.deliveries()) {
      for (const std::string_view frame : SplitFrames(delivery)) {
        const absl::StatusOr<FrameHeader> header = CheckFrame(frame, Checksummed::kNo);
        if (header.ok() && header->encoding == Encoding::kWhole) whole += std::ssize(frame);
      }
    }
    const Time begin = Clock::now();
    RETURN_IF_ERROR(handler(std::move(parcel), cargo));
    if (whole > 0) gauge.Note(whole, begin, Clock::now());
    return absl::OkStatus();
  };
}

}  // namespace

struct Origin::Packing {
  Packing(const Origin& origin, const Wait& wait) : borrowing(origin.Borrow(wait)) {}

  int first = 0;  // Of the request's wants.
  pb::Parcel parcel;
  int64_t host_bytes = 0;  // About what its frames will have.
  Gpu* sender = nullptr;   // That sends its cargo to another node.
  // What the store was passed over for, and must give after all if the cargo does not get it.
  std::vector<std::pair<Order, pb::Delivery*>> stowing;
  Borrowing borrowing;
};

Borrowing Origin::Borrow(const Wait& wait) const {
  return {[this](uint64_t member) { return PortOf(member); }, wait};
}

void Origin::AddRank(uint64_t member, const Port& port) {
  absl::MutexLock lock(&mutex_);
  ports_.insert_or_assign(member, port);
}

void Origin::RemoveRank(uint64_t member) {
  absl::MutexLock lock(&mutex_);
  ports_.erase(member);
}

void Origin::SetStanding(uint64_t member, uint64_t version) {
  absl::MutexLock lock(&mutex_);
  standing_.erase(member);
  if (version != 0) standing_[member] = version;
}

bool Origin::Stands(const StoredBlock& block, uint64_t version) const {
  absl::MutexLock lock(&mutex_);
  const auto found = standing_.find(block.member);
  return found != standing_.end() && found->second == version;
}

bool Origin::Admit(const StoredBlock& block, uint64_t piece, uint64_t version, uint64_t fingerprint) const {
  if (!Stands(block, version)) return false;
  const Journal::Entry entry[] = {{piece, fingerprint}};
  holdings_.journal.Record(version, entry);
  return true;
}

bool Origin::Stores(const StoredBlock& block) {
  absl::ReaderMutexLock lock(&block.copies->mutex);
  return block.copies->current.version != 0 || !block.copies->kept.empty();
}

std::optional<Loan> Origin::Lend(const StoredBlock& block, const Piece& piece, uint64_t target,
                                 uint64_t version) const {
  absl::ReaderMutexLock lock(&block.copies->mutex);
  const BlockCopies::Copy& copy = block.copies->current;
  if (copy.version == 0 || SharedArenaOf(copy.bytes) == nullptr) return std::nullopt;
  if (copy.version != version && copy.version != BlockCopies::kAdopted &&
      holdings_.journal.Fingerprint(copy.version, piece.id) != target) {
    return std::nullopt;
  }
  return Loan{block.ViewOf(copy.bytes.get(), piece.box).AsConst(), copy.bytes};
}

bool Origin::ServesOnDevice(const StoredBlock& block) const {
  mutex_.Lock();
  const auto found = ports_.find(block.member);
  const std::shared_ptr<Pump> pump = found == ports_.end() ? nullptr : found->second.pump;
  mutex_.Unlock();
  return pump != nullptr && pump->OpenOnDevice();
}

std::optional<Port> Origin::PortOf(uint64_t member) const {
  absl::MutexLock lock(&mutex_);
  const auto found = ports_.find(member);
  return found == ports_.end() ? std::nullopt : std::optional(found->second);
}

absl::StatusOr<pb::Description> Origin::Describe(const pb::DescribeRequest& request, const Wait& wait) {
  // Coordinators that never met may have given two versions one number.
  if (request.incarnation() != 0 &&
      holdings_.journal.Incarnations()[request.version()] != request.incarnation())
    return pb::Description();
  const std::shared_ptr<const BlockSet> blocks = holdings_.store.blocks();
  pb::Description description;
  description.mutable_fingerprints()->Resize(request.pieces_size(), 0);
  std::map<const StoredBlock*, std::vector<std::pair<Piece, uint64_t*>>> unknown;
  for (int i = 0; i < request.pieces_size(); ++i) {
    Piece piece(request.pieces(i));
    if (const std::optional<uint64_t> known = holdings_.journal.Fingerprint(request.version(), piece.id)) {
      description.set_fingerprints(i, *known);
      continue;
    }
    const StoredBlock* block = blocks->Holding(piece);
    if (block == nullptr) return pb::Description();
    if (request.may_defer() && Stands(*block, request.version())) {
      description.Clear();
      description.set_deferred(true);
      return description;
    }
    unknown[block].emplace_back(std::move(piece), description.mutable_fingerprints()->Mutable(i));
  }
  for (const auto& [block, pieces] : unknown) {
    if (!DescribeBlock(*block, request.version(), pieces, wait)) return pb::Description();
  }
  return description;
}

bool Origin::DescribeBlock(const StoredBlock& block, uint64_t version,
                           const std::vector<std::pair<Piece, uint64_t*>>& pieces, const Wait& wait) const {
  const std::optional<uint64_t> expected = holdings_.journal.Fingerprint(version, block.key);
  if (!expected && !Stands(block, version)) return false;
  bool found = false;
  const auto describe = [&](const ConstView& view) {
    if (found || (expected ? kernels_.Fingerprint(view, block.box.offset, block.salt) != *expected
                           : !Stands(block, version)))
      return;
    found = true;
    for (const auto& [piece, out] : pieces) {
      *out = kernels_.Fingerprint(block.ViewOf(view.data, piece.box), piece.box.offset, piece.salt);
    }
  };
  if (expected) {
    absl::ReaderMutexLock lock(&block.copies->mutex);
    for (const auto* copy : Written(*block.copies))
      describe(block.ViewOf(copy->bytes.get(), block.box).AsConst());
  }
  if (found) return true;
  Borrowing borrowing = Borrow(wait);
  borrowing.Read(block, block.box, block.salt, [&](const Contents& contents) { describe(contents.view); });
  borrowing.Finish().IgnoreError();
  return found;
}

FrameLabel Origin::LabelWhole(const Order& order, pb::Delivery& out) const {
  // A whole frame that names its base is a delta in which most elements changed.
  out.set_delta(ChangedDensely(order.piece.id, order.held));
  return {order.piece.id, out.delta() ? order.held.value_or(0) : 0, order.target};
}

bool Origin::EncodeIfTarget(const ConstView& view, uint64_t fingerprint, const Order& order,
                            pb::Delivery& out) const {
  if (fingerprint != order.target) return false;
  out.add_frames(EncodeWhole(LabelWhole(order, out), view, order.checksummed));
  return true;
}

bool Origin::Replay(const Order& order, pb::Delivery& out) const {
  const auto route = holdings_.deltas.Replay(order.piece.id, order.held, order.target);
  if (!route || route->empty()) return false;
  Deliver(*route, out);
  return true;
}

void Origin::ReadStore(const BlockSet& blocks, const Order& order, pb::Delivery& out) const {
  const Piece& piece = order.piece;
  const StoredBlock* block = blocks.Holding(piece);
  if (block == nullptr) return;
  const auto fingerprint = [&](const ConstView& view) {
    return kernels_.Fingerprint(view, piece.box.offset, piece.salt);
  };

  absl::ReaderMutexLock lock(&block->copies->mutex);
  for (const BlockCopies::Copy* copy : Written(*block->copies)) {
    const ConstView stored = block->ViewOf(copy->bytes.get(), piece.box).AsConst();
    const uint64_t has = fingerprint(stored);
    if (EncodeIfTarget(stored, has, order, out)) return;

    // The store has moved on, to a newer version or an aborted one, and differences undo. Or an engine
    // that was behind has filled it.
    const auto since = holdings_.deltas.Route(piece.id, order.target, has);
    const auto route = since ? since : holdings_.deltas.Route(piece.id, has, order.target);
    if (!route) continue;
    std::vector<std::byte> scratch(stored.bytes());
    const auto patched = View::Dense(scratch.data(), stored.width, stored.extent);
    kernels_.Copy(patched, stored);
    Changes changes;
    for (const Frame& frame : *route) {
      if (frame.header.elements == patched.elements() &&
          DecodeSparse(frame.header, frame.bytes, changes).ok())
        kernels_.Patch(patched, changes, since ? Direction::kBackward : DirectionOf(frame.header.encoding));
    }
    if (EncodeIfTarget(patched.AsConst(), fingerprint(patched.AsConst()), order, out)) return;
  }
}

void Origin::Pack(const BlockSet& blocks, const pb::FetchRequest& request, const pb::Want& want,
                  Packing& packing) const {
  pb::Delivery& out = *packing.parcel.add_deliveries();
  Order order{Piece(want.piece()), want.has_held() ? std::optional(want.held()) : std::nullopt, want.target(),
              request.local() ? Checksummed::kNo : Checksummed::kYes};
  const uint64_t version = request.version();
  const std::optional<uint64_t> known =
      want.has_target() ? want.target() : holdings_.journal.Fingerprint(version, order.piece.id);
  if (known) {
    order.target = *known;
    if (!want.has_target()) out.set_target(*known);
    if (!want.has_target() && order.held == known) return;
    if (Replay(order, out)) return void(packing.host_bytes += SizeOf(out));
  }
  const StoredBlock* block = blocks.Holding(order.piece);
  if (block == nullptr) return;

  // The label under which the rank's piece is sent, unless it is not wanted after all.
  const auto admit = [this, order, block, version, known,
                      &out](uint64_t fingerprint) -> std::optional<FrameLabel> {
    Order read = order;
    if (!known) {
      if (!Admit(*block, order.piece.id, version, fingerprint)) return std::nullopt;
      out.set_target(read.target = fingerprint);
      if (order.held == fingerprint) return std::nullopt;
    }
    return fingerprint == read.target ? std::optional(LabelWhole(read, out)) : std::nullopt;
  };
  const auto stow = [admit, &out](uint64_t fingerprint, const pb::Stowed& place) {
    const std::optional<FrameLabel> label = admit(fingerprint);
    if (!label) return;
    pb::Stowed& stowed = *out.mutable_stowed() = place;
    stowed.set_base(label->base);
    stowed.set_result(label->result);
  };
  Borrowing& borrowing = packing.borrowing;
  const bool stows = request.cargo_bytes() > 0;
  if (known && Stores(*block)) {
    // A trainer's own GPU is many times faster than the bus. And a pinned store needs no copy on the host.
    const auto loan =
        stows && packing.sender != nullptr ? Lend(*block, order.piece, order.target, version) : std::nullopt;
    if ((stows && request.local() && ServesOnDevice(*block) && borrowing.Stow(*block, order.piece, stow)) ||
        (loan && borrowing.Stow(*packing.sender, *loan, order.piece, stow))) {
      packing.stowing.emplace_back(order, &out);
      return;
    }
    ReadStore(blocks, order, out);
    packing.host_bytes += SizeOf(out);
    if (out.frames_size() > 0) return;
  }
  if (stows && borrowing.Stow(*block, order.piece, stow)) return;
  borrowing.Read(*block, order.piece.box, order.piece.salt, [admit, order, &out](const Contents& contents) {
    if (const auto label = admit(contents.fingerprint))
      out.add_frames(EncodeWhole(*label, contents.view, order.checksummed));
  });
  packing.host_bytes += order.piece.box.elements() * block->dtype.width;
}

absl::Status Origin::Fetch(const pb::FetchRequest& request, Gpu* berth, const Wait& wait,
                           const ParcelHandler& handler) {
  const std::shared_ptr<const BlockSet> blocks = holdings_.store.blocks();
  const int64_t most = (request.cargo_bytes() > 0 && !request.local() ? 2 : 1) * kParcelBytes;
  const ParcelHandler send = request.local() ? handler : Gauged(handler, holdings_.link);
  // The trainer fills the next parcel while this thread sends the last.
  std::deque<Packing> packings;
  absl::Status detour;
  for (int next = 0; next < request.wants_size() || !packings.empty();) {
    while (next < request.wants_size() && packings.size() < 2) {
      Packing& packing = packings.emplace_back(*this, wait);
      packing.first = next;
      packing.sender = request.local() ? nullptr : berth;
      packing.borrowing.AllowCargo(request.cargo_bytes());
      while (next < request.wants_size() && packing.host_bytes < most && !packing.borrowing.laden() &&
             packing.parcel.deliveries_size() < kParcelPieces) {
        Pack(*blocks, request, request.wants(next++), packing);
      }
      packing.borrowing.Start();
    }
    pb::Parcel& parcel = packings.front().parcel;
    Borrowing& borrowing = packings.front().borrowing;
    // A later pass leaves a failed GPU alone, so this happens once for each.
    if (const absl::Status failed = borrowing.Finish(); !failed.ok()) {
      detour.Update(failed);
      next = packings.front().first;
      packings.clear();
      continue;
    }
    RETURN_IF_ERROR(wait.interrupt.status());
    for (const auto& [order, out] : packings.front().stowing) {
      if (!out->has_stowed()) ReadStore(*blocks, order, *out);
    }
    detour.Update(borrowing.refusal());
    if (!detour.ok())
      parcel.set_detour(absl::StrCat("Some pieces passed through host memory: ", detour.message()));
    if (borrowing.cargo() != nullptr && berth != nullptr) borrowing.cargo()->ShareWith(berth->device());
    RETURN_IF_ERROR(send(std::move(parcel), borrowing.cargo()));
    packings.pop_front();
  }
  return absl::OkStatus();
}

absl::Status Origin::Feed(const pb::FeedRequest& request, const Wait& wait, const ParcelHandler& handler) {
  const auto resolve = [this](const Piece& piece, const Journal::Entry& change, pb::Delivery& out) {
    const Order order{piece, change.base, change.fingerprint};
    if (!Replay(order, out)) ReadStore(*holdings_.store.blocks(), order, out);
  };
  return ServeFeed({holdings_.journal, resolve, [](uint64_t) { return absl::OkStatus(); }}, request, wait,
                   Gauged(handler, holdings_.link));
}

}  // namespace weightsync
