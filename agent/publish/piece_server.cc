#include "agent/publish/piece_server.h"

#include <deque>

#include "agent/delta/frame.h"

namespace weightsync::publish {
namespace {

// The copies that have been written, newest first.
std::vector<const store::BlockCopies::Copy*> Written(const store::BlockCopies& copies)
    ABSL_SHARED_LOCKS_REQUIRED(copies.mutex) {
  std::vector<const store::BlockCopies::Copy*> written;
  if (copies.current.version != 0) written.push_back(&copies.current);
  for (auto copy = copies.kept.rbegin(); copy != copies.kept.rend(); ++copy) written.push_back(&*copy);
  return written;
}

BatchHandler MeasuringBandwidth(const BatchHandler& handler, BandwidthGauge& gauge) {
  return [&](pb::PieceBatch&& batch, const Payload& payload) {
    int64_t whole = 0;
    for (const pb::Delivery& delivery : batch.deliveries()) {
      for (const std::string_view frame : transport::FramesOf(delivery, payload)) {
        const absl::StatusOr<delta::FrameHeader> header = delta::CheckFrame(frame, delta::Checksummed::kNo);
        if (header.ok() && header->encoding == delta::Encoding::kWhole) whole += std::ssize(frame);
      }
    }
    const Time begin = Clock::now();
    RETURN_IF_ERROR(handler(std::move(batch), payload));
    if (whole > 0) gauge.Note(whole, begin, Clock::now());
    return absl::OkStatus();
  };
}

View ElementsOf(std::span<char> frame, const Piece& piece) {
  return View::Dense(reinterpret_cast<std::byte*>(frame.data()) + delta::kHeaderBytes, piece.width,
                     piece.box.extent);
}

void SealWhole(const delta::FrameLabel& label, const Piece& piece, std::span<char> frame,
               delta::Checksummed checksummed) {
  const int64_t elements = piece.box.elements();
  delta::SealFrame({label, delta::Encoding::kWhole, piece.width, elements, elements}, frame, checksummed);
}

}  // namespace

struct PieceServer::PendingBatch {
  // A piece that a rank is reading straight into its frame.
  struct Read {
    Request request;
    const StoredBlock& block;
    pb::Delivery& out;
    std::span<char> frame;
    std::optional<uint64_t> fingerprint;
  };

  PendingBatch(const PieceServer& server, const Wait& wait, transport::BufferPool* pool, int64_t most_bytes)
      : builder(pool, most_bytes),
        stored(server.store_.store().holds_any()),
        has_deltas(!server.deltas().empty()),
        reader(server.NewReader(wait)) {
    reads.reserve(transport::kBatchPieces);
  }

  size_t first = 0;  // Of the wanted pieces.
  transport::BatchBuilder builder;
  Gpu* sender = nullptr;  // That sends its buffer to another node.
  // What the store was passed over for, and must give after all if the buffer does not get it.
  std::vector<std::pair<Request, pb::Delivery*>> fallbacks;
  std::vector<Read> reads;  // They never move.
  // What the node had when the batch was begun, so that each piece need not ask.
  const bool stored;
  const bool has_deltas;
  LiveTensorReader reader;  // Last, as its steps use the rest.
};

LiveTensorReader PieceServer::NewReader(const Wait& wait) const {
  return {[this](uint64_t member) { return MemoryOf(member); }, wait};
}

void PieceServer::SetRank(uint64_t member, const RankMemory* memory) {
  absl::MutexLock lock(&mutex_);
  ranks_.erase(member);
  if (memory != nullptr) ranks_.emplace(member, *memory);
}

void PieceServer::SetDeferred(uint64_t member, uint64_t version) {
  absl::MutexLock lock(&mutex_);
  deferred_.erase(member);
  if (version != 0) deferred_[member] = version;
}

bool PieceServer::HasDeferred(const StoredBlock& block, uint64_t version) const {
  absl::MutexLock lock(&mutex_);
  const auto found = deferred_.find(block.member);
  return found != deferred_.end() && found->second == version;
}

bool PieceServer::RecordDeferred(const StoredBlock& block, uint64_t piece, uint64_t version,
                                 uint64_t fingerprint) const {
  if (!HasDeferred(block, version)) return false;
  const store::ManifestEntry entry[] = {{piece, fingerprint}};
  store_.manifests().Record(version, entry);
  return true;
}

bool PieceServer::Stores(const StoredBlock& block) {
  absl::ReaderMutexLock lock(&block.copies->mutex);
  return block.copies->current.version != 0 || !block.copies->kept.empty();
}

std::optional<store::Loan> PieceServer::Lend(const StoredBlock& block, const Piece& piece, uint64_t target,
                                             uint64_t version) const {
  absl::ReaderMutexLock lock(&block.copies->mutex);
  const store::BlockCopies::Copy& copy = block.copies->current;
  if (copy.version == 0 || memory::SharedArenaOf(copy.bytes) == nullptr) return std::nullopt;
  if (copy.version != version && copy.version != store::BlockCopies::kAdopted &&
      store_.manifests().Fingerprint(copy.version, piece.id) != target) {
    return std::nullopt;
  }
  return store::Loan{block.ViewOf(copy.bytes.get(), piece.box).AsConst(), copy.bytes};
}

bool PieceServer::ServesOnDevice(const StoredBlock& block) const {
  const std::optional<RankMemory> memory = MemoryOf(block.member);
  return memory && memory->pump->OpenOnDevice();
}

std::optional<RankMemory> PieceServer::MemoryOf(uint64_t member) const {
  absl::MutexLock lock(&mutex_);
  const auto found = ranks_.find(member);
  return found == ranks_.end() ? std::nullopt : std::optional(found->second);
}

absl::Status PieceServer::Read(const pb::PieceQuery& query, Gpu* gpu, const Wait& wait,
                               const BatchHandler& handler) {
  ASSIGN_OR_RETURN(const transport::QueriedPieces pieces, transport::QueriedPieces::Unpack(query));
  if (query.has_get()) return Get(query, pieces, gpu, wait, handler);
  if (query.has_watch()) return Watch(query, pieces, wait, handler);
  transport::BatchWriter out(handler);
  for (const PieceList& list : pieces.lists()) {
    if (auto manifest =
            Describe(list, query.version(), query.incarnation(), query.describe().may_defer(), wait))
      RETURN_IF_ERROR(out.Add(*std::move(manifest)));
  }
  NoteRefusal(out.batch());
  return out.Send();
}

void PieceServer::NoteRefusal(pb::PieceBatch& batch) const {
  if (const std::string refusal = account_.ledger.Refusal(account_.sync); !refusal.empty())
    batch.set_refusal(refusal);
}

std::optional<pb::Manifest> PieceServer::Describe(const PieceList& list, uint64_t version,
                                                  uint64_t incarnation, bool may_defer,
                                                  const Wait& wait) const {
  // Coordinators that never met may have given two versions one number.
  if (store_.manifests().Incarnations()[version] != incarnation) return std::nullopt;
  if (std::optional<pb::Manifest> planned = store_.manifests().Of(list, version)) return planned;
  const std::shared_ptr<const store::BlockSet> blocks = store_.store().blocks();
  pb::Manifest manifest;
  manifest.set_list(list.key());
  manifest.set_incarnation(incarnation);
  manifest.mutable_fingerprints()->Resize(static_cast<int>(list.size()), 0);
  std::map<const StoredBlock*, std::vector<std::pair<Piece, uint64_t*>>> unknown;
  for (uint32_t i = 0; i < list.size(); ++i) {
    uint64_t* const fingerprint = manifest.mutable_fingerprints()->Mutable(static_cast<int>(i));
    if (const std::optional<uint64_t> known = store_.manifests().Fingerprint(version, list.id(i))) {
      *fingerprint = *known;
      continue;
    }
    const StoredBlock* block = blocks->Holding(list[i]);
    if (block == nullptr) return std::nullopt;
    if (may_defer && HasDeferred(*block, version)) return manifest.clear_fingerprints(), manifest;
    unknown[block].emplace_back(list[i], fingerprint);
  }
  for (const auto& [block, pieces] : unknown) {
    if (!DescribeBlock(*block, version, pieces, wait)) return std::nullopt;
  }
  return manifest;
}

bool PieceServer::DescribeBlock(const StoredBlock& block, uint64_t version,
                                const std::vector<std::pair<Piece, uint64_t*>>& pieces,
                                const Wait& wait) const {
  const std::optional<uint64_t> expected = store_.manifests().Fingerprint(version, block.key);
  if (!expected && !HasDeferred(block, version)) return false;
  bool found = false;
  const auto describe = [&](const ConstView& view) {
    if (found || (expected ? kernels_.Fingerprint(view, block.box.offset, block.salt) != *expected
                           : !HasDeferred(block, version)))
      return;
    found = true;
    for (const auto& [piece, out] : pieces)
      *out = kernels_.Fingerprint(block.ViewOf(view.data, piece.box), piece.box.offset, piece.salt);
  };
  if (expected) {
    absl::ReaderMutexLock lock(&block.copies->mutex);
    for (const auto* copy : Written(*block.copies))
      describe(block.ViewOf(copy->bytes.get(), block.box).AsConst());
  }
  if (found) return true;
  LiveTensorReader reader = NewReader(wait);
  reader.Read(block, block.box, block.salt, [&](const Contents& contents) { describe(contents.view); });
  reader.Finish().IgnoreError();
  return found;
}

delta::FrameLabel PieceServer::LabelWhole(const Request& request, uint64_t result, pb::Delivery& out) const {
  // A whole frame that names what it starts from is a delta in which most elements changed.
  out.set_delta(ChangedDensely(request.piece.id, request.held));
  return {request.piece.id, out.delta() ? request.held.value_or(0) : 0, result};
}

void PieceServer::ReadStore(const store::BlockSet& blocks, const Request& request,
                            transport::BatchBuilder& builder, pb::Delivery& out) const {
  const Piece& piece = request.piece;
  const StoredBlock* block = blocks.Holding(piece);
  if (block == nullptr) return;
  const auto fingerprint = [&](const ConstView& view) {
    return kernels_.Fingerprint(view, piece.box.offset, piece.salt);
  };
  const auto send = [&](const ConstView& view) {
    const std::span<char> frame = builder.AddWhole(piece.bytes(), out);
    kernels_.Copy(ElementsOf(frame, piece), view);
    SealWhole(LabelWhole(request, request.target, out), piece, frame, request.checksummed);
  };

  absl::ReaderMutexLock lock(&block->copies->mutex);
  for (const store::BlockCopies::Copy* copy : Written(*block->copies)) {
    const ConstView stored = block->ViewOf(copy->bytes.get(), piece.box).AsConst();
    const uint64_t has = fingerprint(stored);
    if (has == request.target) return send(stored);

    // The store has moved on, to a newer version or an aborted one, and differences undo. Or an engine
    // that was behind has filled it.
    const auto since = store_.deltas().Route(piece.id, request.target, has);
    const auto route = since ? since : store_.deltas().Route(piece.id, has, request.target);
    if (!route) continue;
    std::vector<std::byte> scratch(stored.bytes());
    const auto patched = View::Dense(scratch.data(), stored.width, stored.extent);
    kernels_.Copy(patched, stored);
    kernels::Changes changes;
    for (const Frame& frame : *route) {
      if (frame.header.elements == patched.elements() &&
          delta::DecodeSparse(frame.header, frame.bytes, changes).ok())
        kernels_.Patch(patched, changes,
                       since ? kernels::Direction::kBackward : delta::DirectionOf(frame.header.encoding));
    }
    if (fingerprint(patched.AsConst()) == request.target) return send(patched.AsConst());
  }
}

std::optional<delta::FrameLabel> PieceServer::Admit(const Request& request, const StoredBlock& block,
                                                    uint64_t fingerprint, pb::Delivery& out) const {
  if (request.deferred_version != 0) {
    if (!RecordDeferred(block, request.piece.id, request.deferred_version, fingerprint)) return std::nullopt;
    out.set_target(fingerprint);
    if (request.held == fingerprint) return std::nullopt;
  } else if (fingerprint != request.target) {
    return std::nullopt;
  }
  return LabelWhole(request, fingerprint, out);
}

bool PieceServer::Pack(const store::BlockSet& blocks, const pb::PieceQuery& query, Request request,
                       std::optional<uint64_t> target, PendingBatch& pending) const {
  const uint64_t version = query.version();
  const std::optional<uint64_t> known =
      target ? target : store_.manifests().Fingerprint(version, request.piece.id);
  const bool held = !target && known && request.held == known;
  request.target = known.value_or(0);
  if (!known) request.deferred_version = version;
  std::vector<Frame> route;
  if (known && !held && pending.has_deltas)
    route = store_.deltas().Replay(request.piece.id, request.held, request.target).value_or(route);
  transport::BatchBuilder& builder = pending.builder;
  if (!builder.Fits(!route.empty() ? store::SizeOf(route) : delta::WholeFrameBytes(request.piece.bytes())))
    return false;
  pb::Delivery& out = *builder.batch().add_deliveries();
  out.set_piece(request.number);
  if (known && !target) out.set_target(*known);
  builder.Add(route, out);
  if (held || !route.empty()) return true;
  const StoredBlock* block = blocks.Holding(request.piece);
  if (block == nullptr || (!known && version == 0)) return true;

  const auto stage = [this, &request, block, &out] {
    return [this, request, block, &out](uint64_t fingerprint, const pb::DevicePiece& place) {
      const std::optional<delta::FrameLabel> label = Admit(request, *block, fingerprint, out);
      if (!label) return;
      pb::DevicePiece& on_device = *out.mutable_on_device() = place;
      on_device.set_from(label->from);
      on_device.set_result(label->result);
    };
  };
  LiveTensorReader& reader = pending.reader;
  const bool stages = query.get().buffer_bytes() > 0;
  if (known && pending.stored && Stores(*block)) {
    // A trainer's own GPU is many times faster than the bus. And a pinned store needs no copy on the host.
    const auto loan = stages && pending.sender != nullptr
                          ? Lend(*block, request.piece, request.target, version)
                          : std::nullopt;
    if ((stages && query.get().local() && ServesOnDevice(*block) &&
         reader.Stage(*block, request.piece, stage())) ||
        (loan && reader.Stage(*pending.sender, *loan, request.piece, stage()))) {
      pending.fallbacks.emplace_back(request, &out);
      return true;
    }
    ReadStore(blocks, request, builder, out);
    if (!out.sizes().empty()) return true;
  }
  if (stages && reader.Stage(*block, request.piece, stage())) return true;
  const std::span<char> frame = builder.AddWhole(request.piece.bytes(), out);
  PendingBatch::Read& read =
      pending.reads.emplace_back(PendingBatch::Read{std::move(request), *block, out, frame});
  const Piece& piece = read.request.piece;
  reader.ReadInto(*block, piece, {ElementsOf(frame, piece).AsConst(), builder.buffer()}, read.fingerprint);
  return true;
}

absl::Status PieceServer::Settle(const store::BlockSet& blocks, PendingBatch& pending) const {
  const absl::Status finished = pending.reader.Finish();
  for (const auto& [request, block, out, frame, fingerprint] : pending.reads) {
    // A rank that has not answered may yet write there.
    if (!fingerprint && pool_ != nullptr) pool_->Discard(pending.builder.buffer());
    const std::optional<delta::FrameLabel> label =
        fingerprint ? Admit(request, block, *fingerprint, out) : std::nullopt;
    label ? SealWhole(*label, request.piece, frame, request.checksummed) : pending.builder.Drop(out);
  }
  RETURN_IF_ERROR(finished);
  for (const auto& [request, out] : pending.fallbacks) {
    if (!out->has_on_device()) ReadStore(blocks, request, pending.builder, *out);
  }
  return absl::OkStatus();
}

absl::Status PieceServer::Get(const pb::PieceQuery& query, const transport::QueriedPieces& pieces, Gpu* gpu,
                              const Wait& wait, const BatchHandler& handler) {
  const pb::PieceQuery::Get& get = query.get();
  const std::vector<transport::QueriedPieces::Wanted>& wanted = pieces.wanted();
  const std::shared_ptr<const store::BlockSet> blocks = store_.store().blocks();
  const int64_t most_bytes = transport::RoomFor(pieces.pointers());
  const auto checksummed = get.local() ? delta::Checksummed::kNo : delta::Checksummed::kYes;
  const BatchHandler send = get.local() ? handler : MeasuringBandwidth(handler, store_.bandwidth());
  constexpr size_t kLookAhead = 8;
  const auto block_ahead = [&](size_t next, size_t ahead) {
    const auto [list, index] = pieces.Locate(wanted[std::min(next + ahead, wanted.size() - 1)].number);
    return list->block(index);
  };
  // The trainer fills the next batch while this thread sends the last.
  std::deque<PendingBatch> batches;
  absl::Status fallback;
  for (size_t next = 0; next < wanted.size() || !batches.empty();) {
    while (next < wanted.size() && batches.size() < 2) {
      PendingBatch& pending = batches.emplace_back(*this, wait, get.local() ? nullptr : pool_, most_bytes);
      pending.first = next;
      pending.sender = get.local() ? nullptr : gpu;
      pending.reader.AllowBuffer(get.buffer_bytes());
      for (; next < wanted.size() && !pending.reader.full(); ++next) {
        blocks->PrefetchEntry(block_ahead(next, 2 * kLookAhead));
        blocks->PrefetchBlock(block_ahead(next, kLookAhead));
        const auto& [number, held, target] = wanted[next];
        if (!Pack(*blocks, query, {pieces[number], held, 0, checksummed, number}, target, pending)) break;
      }
      pending.reader.Start();
    }
    LiveTensorReader& reader = batches.front().reader;
    // A later pass leaves a failed GPU alone, so this happens once for each.
    if (const absl::Status failed = Settle(*blocks, batches.front()); !failed.ok()) {
      fallback.Update(failed);
      next = batches.front().first;
      batches.clear();
      continue;
    }
    RETURN_IF_ERROR(wait.interrupt.status());
    auto [built, payload] = batches.front().builder.Finish();
    pb::PieceBatch& batch = *built;
    payload.device = reader.buffer();
    fallback.Update(reader.refusal());
    if (!fallback.ok()) {
      batch.mutable_fallback()->set_code(pb::Reason::HOST_TRANSPORT);
      batch.mutable_fallback()->set_detail(
          absl::StrCat("Some pieces passed through host memory: ", fallback.message()));
    }
    NoteRefusal(batch);
    if (reader.buffer() != nullptr && gpu != nullptr) reader.buffer()->ShareWith(gpu->device());
    RETURN_IF_ERROR(send(std::move(batch), payload));
    batches.pop_front();
  }
  return absl::OkStatus();
}

absl::Status PieceServer::Watch(const pb::PieceQuery& query, const transport::QueriedPieces& pieces,
                                const Wait& wait, const BatchHandler& handler) {
  const store::VersionManifests& manifests = store_.manifests();
  const auto frames = [&](const PieceList& list, uint32_t index, uint64_t version,
                          transport::BatchBuilder& builder, pb::Delivery& out) {
    if (const std::optional<Frame> delta = store_.deltas().Find(version, list.id(index)))
      return builder.Add({&*delta, 1}, out);
    if (const std::optional<uint64_t> target = manifests.Fingerprint(version, list.id(index)))
      ReadStore(*blocks(), {list[index], manifests.DenseFrom(version, list.id(index)), *target}, builder,
                out);
  };
  return transport::ServeWatch(
      {manifests.changes(), frames, std::bind_front(&store::VersionManifests::Of, &manifests),
       [](uint64_t) { return absl::OkStatus(); }, pool_,
       [this] { return store_.store().holds_any() || !store_.deltas().empty(); }},
      query, pieces.pointers(), wait, MeasuringBandwidth(handler, store_.bandwidth()));
}

}  // namespace weightsync::publish
