// Lets the shared bridge load with the libstdc++ of GCC 8. In Python, torch has loaded the system's
// by then, so a newer one cannot come along. These are the few newer symbols that it would need.
#pragma once

#include <cxxabi.h>

#include <exception>
#include <sstream>

#if defined(__GLIBCXX__) && defined(__x86_64__) && !defined(__clang__)
#if _GLIBCXX_RELEASE >= 12
__asm__(
    ".symver _ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE,"
    "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE@GLIBCXX_3.4.11");
#endif

template std::string std::stringbuf::str() const&;

extern "C" __attribute__((weak, used)) void __cxa_call_terminate(void* exception) noexcept {
  if (exception) __cxxabiv1::__cxa_begin_catch(exception);
  std::terminate();
}
#endif
