#include "agent/distribute/peer_source.h"

#include <map>

#include "agent/transport/device_buffer.h"
#include "common/status.h"

namespace weightsync::distribute {
namespace {

using Query = pb::PieceQuery;

bool IsFor(Query::Role, const Search&, const ManifestRequest& request) { return request.manifest == nullptr; }

bool IsFor(Query::Role role, const Search& search, const PieceRequest& request) {
  // A rank asks the trainer's node once more, to hear why it has nothing.
  if (request.done || (request.searched && (role == Query::RELAY || search.reader == Search::Reader::kPeer)))
    return false;
  // Only a trainer's node is believed about a fingerprint that nobody has told yet.
  return role == Query::TRAINER || request.target.has_value();
}

Query GetQuery(PieceSource::Requests requests) {
  Query query;
  Query::Get& get = *query.mutable_get();
  for (auto next = requests.begin(); next != requests.end();) {
    const PieceList* const list = (*next)->list;
    plan::PiecePacker packer;
    for (; next != requests.end() && (*next)->list == list; ++next) {
      const PieceRequest& request = **next;
      packer.Add(request.piece());
      get.add_known((request.held ? Query::Get::HELD : 0) | (request.target ? Query::Get::TARGET : 0));
      get.add_held(request.held.value_or(0));
      get.add_targets(request.target.value_or(0));
    }
    pb::PackedList& packed = *query.add_lists();
    packed.set_source(list->source());
    packed.set_pieces(packer.Take());
  }
  return query;
}

absl::Status ReadFrames(const pb::Delivery& delivery, const PieceRequest& request,
                        delta::Checksummed checksummed, const Payload& payload, const DeviceBuffer& buffer,
                        std::vector<Frame>& frames) {
  if (delivery.has_on_device()) {
    const pb::DevicePiece& piece = delivery.on_device();
    ASSIGN_OR_RETURN(const ConstView view,
                     transport::DevicePieceView(piece, request.piece().box.extent, buffer));
    const delta::FrameLabel label{request.id(), piece.from(), piece.result()};
    const delta::FrameHeader header{label, delta::Encoding::kWhole, view.width, view.elements(),
                                    view.elements()};
    frames.push_back({header, {}, buffer, {view.data, view.device}});
  }
  for (const std::string_view bytes : transport::FramesOf(delivery, payload)) {
    ASSIGN_OR_RETURN(const delta::FrameHeader header, delta::CheckFrame(bytes, checksummed));
    frames.push_back({header, bytes, payload.host});
  }
  return absl::OkStatus();
}

}  // namespace

template <typename Request, typename MakeQuestion>
absl::Status PeerSource::AskNodes(Search& search, std::span<Request* const> requests, Query::BodyCase kind,
                                  MakeQuestion question) {
  reader_failure_ = absl::OkStatus();
  const auto going = [&] {
    return reader_failure_.ok() && search.wait.interrupt.status().ok() && Clock::now() < search.wait.deadline;
  };
  const auto question_for = [&](const std::string& address, std::span<Request* const> among) {
    std::vector<Request*> open(among.begin(), among.end());
    std::erase_if(open, [&](const Request* request) {
      const std::string& source = request->list->source();
      return !IsFor(role_, search, *request) ||
             (role_ == Query::RELAY && (source == address || source == peers_.self()));
    });
    return open.empty() ? std::nullopt : std::optional(Complete(question(address, std::move(open)), search));
  };
  const auto ask_for_rest = [&](const std::string& address) {
    std::optional<Question> asked = question_for(address, requests);
    return asked ? peers_.Read(*peers_.Dial(address), address, std::move(asked->query), search.gpu,
                               search.wait, asked->handler)
                 : absl::OkStatus();
  };
  absl::Status failure;
  if (role_ == Query::TRAINER) {
    std::vector<transport::Reading> readings;
    for (auto first = requests.begin(); first != requests.end();) {
      const std::string& source = (*first)->list->source();
      const auto last = std::find_if(first, requests.end(),
                                     [&](const Request* next) { return next->list->source() != source; });
      if (std::optional<Question> asked = question_for(source, {std::exchange(first, last), last}))
        readings.push_back(peers_.ReadingOf(source, std::move(asked->query), std::move(asked->handler)));
    }
    Interrupt stop;
    const Interrupt::Watch watch(search.wait.interrupt,
                                 [&stop](const absl::Status& cause) { stop.Raise(cause); });
    for (transport::Reading& reading : readings) {
      reading.handler = [&, handler = std::move(reading.handler)](pb::PieceBatch&& batch,
                                                                  const Payload& payload) {
        absl::Status handled = handler(std::move(batch), payload);
        if (!reader_failure_.ok()) stop.Raise(reader_failure_);
        return handled;
      };
    }
    transport::ReadAll(readings, search.gpu, {search.wait.deadline, stop});
    for (const transport::Reading& reading : readings) failure.Update(reading.status);
  } else if (role_ == Query::HOLDER) {
    const pb::Chain chain = peers_.ChainOf(search.lane);
    for (const std::string& address : chain.holders()) {
      if (going() && search.reader != Search::Reader::kPeer) ask_for_rest(address).IgnoreError();
    }
  } else {
    for (std::optional<std::string> relay;
         going() && (relay = peers_.RelayFor(search.lane, search.fresh, kind));) {
      const absl::Status asked = ask_for_rest(*relay);
      if (!going()) break;
      peers_.NoteResult(*relay, kind, asked);
      if (asked.ok()) break;
      search.stats.Merge(
          {.passed_over = absl::StrCat("The relay at ", *relay, " was passed over: ", asked.message())});
    }
  }
  return reader_failure_.ok() ? failure : reader_failure_;
}

PeerSource::Question PeerSource::Complete(Question question, Search& search) {
  question.query.set_role(role_);
  question.query.set_version(search.version.number);
  question.query.set_incarnation(search.version.incarnation);
  question.query.set_lane(search.lane);
  question.handler = [this, &search, handler = std::move(question.handler)](pb::PieceBatch&& batch,
                                                                            const Payload& payload) {
    RETURN_IF_ERROR(handler(std::move(batch), payload));
    // The sender may be waiting for the reader to let its buffer go.
    return reader_failure_ = search.idle();
  };
  return question;
}

absl::Status PeerSource::Describe(Search& search, std::span<ManifestRequest* const> requests) {
  std::optional<std::string> refusal;
  const auto ask = [&](const std::string&, const std::vector<ManifestRequest*>& open) {
    Query query;
    query.mutable_describe()->set_may_defer(search.may_defer);
    std::multimap<uint64_t, ManifestRequest*> by_key;
    for (ManifestRequest* request : open) {
      pb::PackedList& packed = *query.add_lists();
      packed.set_source(request->list->source());
      packed.set_pieces(request->list->Pack());
      by_key.emplace(request->list->key(), request);
    }
    const auto take = [&refusal, by_key](pb::PieceBatch&& batch, const Payload&) {
      if (batch.has_refusal()) refusal = batch.refusal();
      for (pb::Manifest& answer : *batch.mutable_manifests()) {
        const auto manifest = std::make_shared<const pb::Manifest>(std::move(answer));
        for (auto [asked, end] = by_key.equal_range(manifest->list()); asked != end; ++asked)
          asked->second->manifest = manifest;
      }
      return absl::OkStatus();
    };
    return Question{std::move(query), take};
  };
  absl::Status asked = AskNodes(search, requests, Query::kDescribe, ask);
  if (std::ranges::any_of(requests, [](const auto* request) { return request->manifest == nullptr; }))
    search.stats.Merge({.refusal = refusal});
  return asked;
}

absl::Status PeerSource::Get(Search& search, Requests requests, Handler handler) {
  return AskNodes(search, requests, Query::kGet,
                  [&](const std::string& address, std::vector<PieceRequest*> open) {
                    return GetFrom(address, search, std::move(open), handler);
                  });
}

PeerSource::Question PeerSource::GetFrom(const std::string& address, Search& search,
                                         std::vector<PieceRequest*> requests, Handler handler) {
  const bool local = address == peers_.self();
  const bool on_device = search.gpu != nullptr && !search.via_host;
  Query query = GetQuery(requests);
  query.mutable_get()->set_fresh(search.fresh);
  query.mutable_get()->set_local(local);
  query.mutable_get()->set_paused(search.paused);
  query.mutable_get()->set_via_host(!on_device);
  if (local && on_device) query.mutable_get()->set_buffer_bytes(search.gpu->unit_bytes());
  ProgressDeadline progress(requests.size(), search.wait.deadline);
  auto take = [=, this, &search, requests = std::move(requests)](pb::PieceBatch&& batch,
                                                                 const Payload& payload) mutable {
    if (batch.has_fallback()) search.stats.Merge({.fallback = batch.fallback()});
    for (const pb::Delivery& answer : batch.deliveries()) {
      if (answer.piece() >= requests.size())
        return Unavailable("the agent at ", address, " sent more than it was asked for.");
      PieceRequest& request = *requests[answer.piece()];
      request.damage = absl::OkStatus();
      if (!request.target && answer.has_target()) request.target = answer.target();
      Delivery delivery{.sender = &address};
      delivery.checksums =
          ReadFrames(answer, request, local ? delta::Checksummed::kNo : delta::Checksummed::kYes, payload,
                     on_device ? payload.device : nullptr, delivery.frames);
      if (delivery.frames.empty() && delivery.checksums.ok() &&
          (!request.target || request.target != request.held)) {
        if (batch.has_refusal()) search.stats.refusal = batch.refusal();
        continue;
      }
      RETURN_IF_ERROR(reader_failure_ = handler(request, std::move(delivery)));
      progress.Count();
    }
    if (batch.searched()) {
      for (PieceRequest* request : requests) request->searched = request->damage.ok();
    }
    const bool late = role_ == Query::RELAY && Clock::now() > progress.due();
    return late ? Timeout("it would not have finished within the timeout.") : absl::OkStatus();
  };
  return {std::move(query), std::move(take)};
}

}  // namespace weightsync::distribute
