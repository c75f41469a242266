#pragma once

#include "precision/precision.h"

namespace mantissa::analysis {

// Defines a precision in sentences, so that a report can be understood without the config.
std::vector<std::string> in_words(const Precision& precision);
// Only its last sentences: those on OsciReset, whole blocks in the fallback, delayed scaling and attention.
std::vector<std::string> further_fields_in_words(const Precision& precision);

}  // namespace mantissa::analysis
