#pragma once

// The start and end of MPI in this process.

#include <mpi.h>

#include <string_view>

namespace mantissa {

void check_mpi(int status, std::string_view call);

// A new copy of MPI's world, which returns its errors, so that a user's own calls and handler are left alone.
// It starts MPI if need be.
MPI_Comm copy_of_mpi_world();

bool mpi_has_ended();

}  // namespace mantissa
