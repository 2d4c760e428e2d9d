#pragma once

#include <google/protobuf/message.h>

#include "tests/fuzz/target.h"

namespace weightsync::fuzz {

// Sets, adds, repeats or removes one field at any depth. A change of bytes would seldom leave the
// lengths around it right.
void MutateMessage(google::protobuf::Message& message, std::minstd_rand& random, MutateBytes mutate_bytes);

}  // namespace weightsync::fuzz
