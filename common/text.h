#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace weightsync {

// "1.5 MiB".
std::string HumanBytes(int64_t bytes);

// In double quotes, with control characters escaped.
std::string Quoted(const std::string& text);

// Valid UTF-8 of at most `bytes`, which is 3 or more. It ends in "..." if some was cut off.
std::string Clipped(const std::string& text, size_t bytes);

// "1 piece", "2 pieces".
std::string Counted(int64_t count, const std::string& noun);

// The first few items, and how many more there are.
std::string Listed(const std::vector<std::string>& items);

// " Did you mean X?" if a candidate is close to `name`, and otherwise nothing.
std::string Suggestion(const std::string& name, const std::vector<std::string>& candidates);

}  // namespace weightsync
