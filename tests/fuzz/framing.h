#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "agent/kernels/elements.h"

// The window protocol's framing, written without Channel so that the two can be compared.
namespace weightsync::fuzz {

template <typename Message>
std::string Framed(const Message& message) {
  std::string length(sizeof(uint32_t), 0);
  kernels::StoreElement(static_cast<uint32_t>(message.ByteSizeLong()), length.data());
  return length + message.SerializeAsString();
}

// Takes a message off the front of `stream`. If no whole and valid one is there, it takes nothing.
template <typename Message>
std::optional<Message> TakeMessage(std::string_view& stream) {
  if (stream.size() < sizeof(uint32_t)) return std::nullopt;
  const auto length = kernels::LoadElement<uint32_t>(stream.data());
  const std::string_view rest = stream.substr(sizeof(uint32_t));
  Message message;
  if (length > rest.size() || !message.ParseFromArray(rest.data(), static_cast<int>(length)))
    return std::nullopt;
  stream = rest.substr(length);
  return message;
}

}  // namespace weightsync::fuzz
