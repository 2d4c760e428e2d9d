#include "operator/loop/reflector.h"

#include "common/backoff.h"
#include "common/log.h"
#include "common/status.h"

namespace weightsync {
namespace {

using namespace std::chrono_literals;

// Real pods take tens of kilobytes each, and a page is held whole.
constexpr int kPageSize = 200;
constexpr std::chrono::seconds kPageTimeout(60);
constexpr std::chrono::seconds kLeastWatch(300);
// A watch that lasted this long, or that brought an event, was a success whatever ended it.
constexpr std::chrono::seconds kHealthyWatch(10);
constexpr size_t kMaxEventBytes = 16 << 20;

// Leaves out the bulk of each object, which nothing here reads. Its metadata's keys are at `depth`.
kube::Json ParseSlim(std::string_view text, int depth) {
  static constexpr std::string_view kBulk[] = {
      "managedFields",     "annotations",           "containers",  "initContainers",  "affinity",
      "containerStatuses", "initContainerStatuses", "tolerations", "ownerReferences", "ephemeralContainers"};
  const auto keep = [&](int level, kube::Json::parse_event_t event, const kube::Json& key) {
    return event != kube::Json::parse_event_t::key || level != depth ||
           std::ranges::find(kBulk, key.get_ref<const std::string&>()) == std::end(kBulk);
  };
  return kube::Json::parse(text, keep, /*allow_exceptions=*/false);
}

}  // namespace

Reflector::Reflector(kube::ApiClient& api, const std::string& path, const std::string& field_selector,
                     Mirror& mirror, Interrupt& stop)
    : api_(api),
      path_(path),
      query_(field_selector.empty() ? "?" : "?fieldSelector=" + kube::Escaped(field_selector) + "&"),
      mirror_(mirror),
      stop_(stop),
      thread_([this] { Run(); }) {}

void Reflector::Run() {
  Backoff backoff;
  do {
    absl::Status status = resource_version_.empty() ? List() : absl::OkStatus();
    const Time start = Clock::now();
    const std::string from = resource_version_;
    if (status.ok()) status = Watch();
    if (resource_version_ != from || Clock::now() - start >= kHealthyWatch) backoff.Reset();
    if (absl::IsOutOfRange(status)) {
      Log(Level::kInfo, "listing again", {{"path", path_}, {"cause", std::string(status.message())}});
      resource_version_.clear();
    } else if (!status.ok() && stop_.status().ok()) {
      LogSparingly(Level::kWarning, "cannot follow",
                   {{"path", path_},
                    {"cause", absl::StrCat(status.message(),
                                           absl::IsNotFound(status) ? " Is the CRD installed?" : "")}});
    }
  } while (stop_.Sleep(backoff.Fail(100ms, 20s)));
}

absl::Status Reflector::List() {
  mirror_.BeginList();
  std::string token;
  std::string version;
  do {
    const std::string next = token.empty() ? "" : "&continue=" + kube::Escaped(token);
    const absl::StatusOr<std::string> body =
        api_.Call({.path = absl::StrCat(path_, query_, "limit=", kPageSize, next)},
                  {Clock::now() + kPageTimeout, stop_});
    if (!body.ok()) return body.status();
    const kube::Json page = ParseSlim(*body, 4);
    version = kube::TextAt(page, "metadata", "resourceVersion");
    // Taken for an empty list, it would have every sync deleted.
    if (version.empty()) return Unavailable("the answer is not a list.");
    for (const kube::Json& item : kube::At(page, "items")) mirror_.Listed(item);
    token = kube::TextAt(page, "metadata", "continue");
  } while (!token.empty());
  mirror_.EndList();
  resource_version_ = version;
  synced_ = true;
  return absl::OkStatus();
}

absl::Status Reflector::Watch() {
  const std::chrono::seconds length = kLeastWatch + std::chrono::seconds(RandomId() % kLeastWatch.count());
  const std::string path = absl::StrCat(path_, query_, "watch=true&allowWatchBookmarks=true&resourceVersion=",
                                        kube::Escaped(resource_version_), "&timeoutSeconds=", length.count());
  std::string line;
  return api_.Stream({.path = path}, {Clock::now() + length + 30s, stop_}, [&](std::string_view chunk) {
    for (size_t end = 0; (end = chunk.find('\n')) != std::string_view::npos; chunk.remove_prefix(end + 1)) {
      line += chunk.substr(0, end);
      if (!line.empty()) RETURN_IF_ERROR(Apply(line));
      line.clear();
    }
    line += chunk;
    return line.size() <= kMaxEventBytes ? absl::OkStatus() : absl::OutOfRangeError("an event is oversized.");
  });
}

absl::Status Reflector::Apply(std::string_view line) {
  const kube::Json event = ParseSlim(line, 3);
  const std::string type = kube::TextAt(event, "type");
  const kube::Json& object = kube::At(event, "object");
  if (type == "ERROR")
    return kube::FromHttp(static_cast<int>(kube::NumberAt(object, "code")), kube::Dumped(object));
  const std::string version = kube::TextAt(object, "metadata", "resourceVersion");
  if (version.empty()) return absl::OutOfRangeError("an event is unreadable.");
  if (type != "BOOKMARK") mirror_.Changed(object, type == "DELETED");
  resource_version_ = version;
  return absl::OkStatus();
}

}  // namespace weightsync
