#include "api/fat_binary.h"

#include <dlfcn.h>

#include <cstring>

#include "machine/card.h"

namespace gpusim {
namespace {

struct Header {
  u32 magic;
  u16 version, header_bytes;
  u64 entries_bytes;
};

struct Entry {
  static constexpr u16 kPtx = 1;
  static constexpr u64 kCompressedByLz4 = 0x2000, kCompressedByZstd = 0x8000;

  u16 kind, version;
  u32 header_bytes;
  u64 payload_bytes;
  u32 compressed_bytes, unknown[2], capability, more_unknown[2];
  u64 flags, zero, text_bytes;

  const char* payload() const { return reinterpret_cast<const char*>(this) + header_bytes; }
  const Entry* next() const { return reinterpret_cast<const Entry*>(payload() + payload_bytes); }

  std::string text() const {
    require(!(flags & kCompressedByLz4), "the simulator lacks LZ4, which nvcc used before CUDA 13");
    if (!(flags & kCompressedByZstd)) return {payload(), strnlen(payload(), payload_bytes)};
    // Loaded by name, since systems have the library without its headers.
    using Decompress = size_t (*)(void*, size_t, const void*, size_t);
    const auto decompress = Decompress(dlsym(dlopen("libzstd.so.1", RTLD_NOW), "ZSTD_decompress"));
    require(decompress, "the simulator needs libzstd");
    std::string text(text_bytes, 0);
    decompress(text.data(), text.size(), payload(), compressed_bytes);
    return text;
  }
};
static_assert(sizeof(Entry) == 64);

// PTX for a target such as sm_90a or sm_100f runs on no later generation.
bool is_for_one_generation(const std::string& text, u32 capability) {
  const std::string target = ".target sm_" + std::to_string(capability);
  return isalpha(text[text.find(target) + target.size()]);
}

std::vector<std::unique_ptr<Module>> read_modules(const u8* data) {
  const auto& header = *reinterpret_cast<const Header*>(data);
  const auto at = [&](u64 offset) {
    return reinterpret_cast<const Entry*>(data + header.header_bytes + offset);
  };
  std::multimap<int, const Entry*, std::greater<>> newest_first;
  for (const Entry* entry = at(0); entry < at(header.entries_bytes); entry = entry->next()) {
    if (entry->kind == Entry::kPtx) newest_first.emplace(entry->capability, entry);
  }
  std::vector<std::unique_ptr<Module>> modules;
  for (const auto& [capability, entry] : newest_first) {
    if (capability > card().capability()) continue;
    std::string text = entry->text();
    if (capability / 10 == card().major || !is_for_one_generation(text, capability)) {
      modules.push_back(std::make_unique<Module>(std::move(text)));
    }
  }
  return modules;
}

}  // namespace

Kernel* FatBinary::kernel(const std::string& name) {
  if (!modules_) modules_ = read_modules(data_);
  for (const auto& module : *modules_) {
    if (Kernel* found = module->kernel(name)) return found;
  }
  return nullptr;
}

}  // namespace gpusim
