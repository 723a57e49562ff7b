#include "api/errors.h"

namespace gpusim {

thread_local int last_error = 0;
int sticky_error = 0;
static std::string last_reason = "gpusim lacks a CUDA function";

int refuse(int error, const std::string& why) {
  constexpr size_t kLongestText = 1500;
  fprintf(stderr, "gpusim: %s\n", why.c_str());
  if (!sticky_error) last_reason = "gpusim: " + why.substr(0, kLongestText);
  return last_error = error;
}

const char* error_text(int error) { return error ? last_reason.c_str() : "no error"; }

}  // namespace gpusim
