#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "common/random_id.h"

namespace weightsync {

// Plain files that stand where the kernel's would.
class FixtureFolder {
 public:
  ~FixtureFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

  void Write(const std::filesystem::path& name, const std::string& text) const {
    std::filesystem::create_directories((path_ / name).parent_path());
    std::ofstream(path_ / name) << text;
  }

 private:
  const std::filesystem::path path_ = testing::TempDir() + "weightsync-" + std::to_string(RandomId());
};

}  // namespace weightsync
