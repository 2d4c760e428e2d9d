#include "agent/transport/net/channel.h"

#include <cstring>

#include "common/status.h"

namespace weightsync::transport {

void SendMessage(Connection& connection, const google::protobuf::MessageLite& message,
                 Connection::Done done) {
  std::string bytes(sizeof(uint32_t), '\0');
  message.AppendToString(&bytes);
  const auto length = static_cast<uint32_t>(bytes.size() - sizeof(uint32_t));
  std::memcpy(bytes.data(), &length, sizeof(length));
  connection.Write(std::move(bytes), {}, std::move(done));
}

void ReadMessage(const std::shared_ptr<Connection>& connection, int64_t limit,
                 google::protobuf::MessageLite& message, Connection::Done done) {
  struct Reading {
    void Finish(const absl::Status& status) const {
      if (!status.ok()) connection->Close(status);
      done(status);
    }

    std::shared_ptr<Connection> connection;
    Connection::Done done;
    uint32_t length = 0;
    std::unique_ptr<std::byte[]> bytes;
  };
  const auto reading = std::make_shared<Reading>(Reading{connection, std::move(done)});
  const auto parse = [reading, &message](const absl::Status& read) {
    const bool sound =
        !read.ok() || message.ParseFromArray(reading->bytes.get(), static_cast<int>(reading->length));
    reading->Finish(sound ? read : Unavailable("it sent a malformed message."));
  };
  connection->Read(std::as_writable_bytes(std::span(&reading->length, 1)), [=](const absl::Status& read) {
    if (!read.ok()) return reading->Finish(read);
    if (reading->length > limit)
      return reading->Finish(
          Unavailable("it sent a message of ", reading->length, " bytes; the limit is ", limit, "."));
    reading->bytes = std::make_unique_for_overwrite<std::byte[]>(reading->length);
    reading->connection->Read({reading->bytes.get(), reading->length}, parse);
  });
}

}  // namespace weightsync::transport
