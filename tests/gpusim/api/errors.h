// Errors, which have the same numbers in the runtime and in the driver.
#pragma once

#include "base.h"

namespace gpusim {

extern thread_local int last_error;
extern int sticky_error;  // after a kernel's fault, as on a card, everything fails

int refuse(int error, const std::string& why);  // prints why, and keeps it as the error's text
const char* error_text(int error);

// The outcome of a call, as whichever API's type.
struct Status {
  int error = 0;

  template <class Error>
  operator Error() const {
    return Error(error);
  }
};

template <class T, class Value>
Status answer(T* place, Value value) {
  *place = T(value);
  return {};
}

}  // namespace gpusim
