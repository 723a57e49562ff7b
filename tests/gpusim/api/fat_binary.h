// What nvcc embeds in an object file: machine code, and perhaps PTX, for some architectures.
#pragma once

#include <optional>

#include "ptx/module.h"

namespace gpusim {

class FatBinary {
 public:
  explicit FatBinary(const u8* data) : data_(data) {}
  Kernel* kernel(const std::string& name);  // from the best PTX for the card, or null

 private:
  const u8* data_;
  std::optional<std::vector<std::unique_ptr<Module>>> modules_;  // best first
};

}  // namespace gpusim
