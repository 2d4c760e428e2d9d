#include "tests/fuzz/message_mutator.h"

#include <bit>

#include "common/text.h"

namespace weightsync::fuzz {
namespace {

using Field = google::protobuf::FieldDescriptor;

// Small, or beside a power of two, where limits and overflows are.
uint64_t EdgeNumber(std::minstd_rand& random) {
  if (random() % 2 == 0) return random() % 12;
  const uint64_t number = (uint64_t{1} << random() % 64) + random() % 3 - 1;
  return random() % 8 == 0 ? -number : number;
}

}  // namespace

void MutateMessage(google::protobuf::Message& message, std::minstd_rand& random, MutateBytes mutate_bytes) {
  const google::protobuf::Reflection& access = *message.GetReflection();
  std::vector<const Field*> fields;
  // Mostly those that are set, since another member of a oneof would replace the whole message.
  if (random() % 4 != 0) access.ListFields(message, &fields);
  if (fields.empty()) {
    for (int i = 0; i < message.GetDescriptor()->field_count(); ++i)
      fields.push_back(message.GetDescriptor()->field(i));
  }
  if (fields.empty()) return;
  const Field* field = fields[random() % fields.size()];
  if (random() % 16 == 0) return access.ClearField(&message, field);

  // In a repeated field, `size` stands for a new entry.
  const int size = field->is_repeated() ? access.FieldSize(message, field) : 0;
  const int index = static_cast<int>(random() % (size + 1));
  const auto put = [&](auto value, auto set, auto replace, auto add) {
    if (!field->is_repeated()) return (access.*set)(&message, field, value);
    return index < size ? (access.*replace)(&message, field, index, value)
                        : (access.*add)(&message, field, value);
  };
  using Access = google::protobuf::Reflection;
  const uint64_t number = EdgeNumber(random);
  switch (field->cpp_type()) {
    case Field::CPPTYPE_MESSAGE: {
      google::protobuf::Message* inner = !field->is_repeated() ? access.MutableMessage(&message, field)
                                         : index < size
                                             ? access.MutableRepeatedMessage(&message, field, index)
                                             : access.AddMessage(&message, field);
      if (size > 0 && index == size)
        inner->CopyFrom(access.GetRepeatedMessage(message, field, static_cast<int>(random() % size)));
      return MutateMessage(*inner, random, mutate_bytes);
    }
    case Field::CPPTYPE_STRING: {
      std::string text = field->is_repeated() ? "" : access.GetString(message, field);
      mutate_bytes(text);
      return put(Clipped(text, text.size()), &Access::SetString, &Access::SetRepeatedString,
                 &Access::AddString);
    }
    case Field::CPPTYPE_INT64:
      return put(number, &Access::SetInt64, &Access::SetRepeatedInt64, &Access::AddInt64);
    case Field::CPPTYPE_UINT64:
      return put(number, &Access::SetUInt64, &Access::SetRepeatedUInt64, &Access::AddUInt64);
    case Field::CPPTYPE_UINT32:
      return put(number, &Access::SetUInt32, &Access::SetRepeatedUInt32, &Access::AddUInt32);
    case Field::CPPTYPE_ENUM:
      return put(number, &Access::SetEnumValue, &Access::SetRepeatedEnumValue, &Access::AddEnumValue);
    case Field::CPPTYPE_BOOL:
      return put(number % 2 == 0, &Access::SetBool, &Access::SetRepeatedBool, &Access::AddBool);
    case Field::CPPTYPE_DOUBLE:
      return put(std::bit_cast<double>(number), &Access::SetDouble, &Access::SetRepeatedDouble,
                 &Access::AddDouble);
    default:
      REQUIRE(false && "the protocol has a new type of field");
  }
}

}  // namespace weightsync::fuzz
