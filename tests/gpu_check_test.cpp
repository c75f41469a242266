// Tests scripts/gpu-check and its bundle on simulated nodes.

#include <gnu/libc-version.h>

#include "core/check.h"
#include "tests/support/workspace.h"

namespace mantissa::test {
namespace {

class Scripts : public Workspace {
 protected:
  void write_script(const std::string& name, const std::string& commands) const {
    create_directories(at(name).parent_path());
    permissions(write(name, "#!/bin/sh\n" + commands + "\n"), std::filesystem::perms::owner_all);
  }

  void copy_script(const std::string& name, const std::string& folder) const {
    create_directories(at(folder));
    copy(source_folder() / "scripts" / name, at(folder), std::filesystem::copy_options::skip_existing);
  }
};

class GpuCheck : public Scripts {
 protected:
  // Runs gpu-check in a bundle whose `mantissa` is a shell script with the commands in `program`.
  Outcome check(const std::string& program, const std::string& sections = "") const {
    copy_script("gpu-check", "scripts");
    write("environment", "MANTISSA_MPIEXEC=$root/bin/mpirun");
    write_script("build/mantissa", program);
    return run("PYTHONPATH=$PWD/site env -u LD_LIBRARY_PATH -u NCCL_MAX_CTAS scripts/gpu-check " + sections);
  }

  // Writes the files that pip would leave after installing `package`.
  void install(const std::string& package, const std::string& library, const std::string& content) const {
    const std::string record = "site/" + package + "-1.dist-info";
    create_directories(at(record));
    create_directories(at("site/nvidia/" + library).parent_path());
    write("site/nvidia/" + library, content);
    write(record + "/METADATA", "Name: " + package + "\nVersion: 1\n");
    write(record + "/RECORD", fmt::format("nvidia/{},,{}\n", library, content.size()));
  }
};

TEST_F(GpuCheck, TakesOnlyCuda13sLibrariesFromPython) {
  if (run("python3 -c 'import importlib.metadata'").status != 0) GTEST_SKIP() << "there is no Python";
  install("nvidia_cublas", "cu13/lib/libcublasLt.so.13", "13");
  install("nvidia_cublas_cu12", "cublas/lib/libcublasLt.so.12", "12");
  install("nvidia_cudnn_cu12", "cudnn/lib/libcudnn.so.9", "for 12");
  install("nvidia_nccl_cu13", "nccl/lib/libnccl.so.2", "for 13");
  const auto folders = [&] {
    check(R"(echo "$LD_LIBRARY_PATH" | tr : '\n' | sed -n "s|^$PWD/site/nvidia/||p" >folders)");
    return read_text(at("folders"));
  };
  EXPECT_EQ(folders(), "cu13/lib\nnccl/lib\n");
  install("nvidia_nccl_cu12", "nccl/lib/libnccl.so.2", "overwritten for 12");
  install("nvidia_cudnn_cu13", "cudnn/lib/libcudnn.so.9", "overwritten for 13");
  EXPECT_EQ(folders(), "cu13/lib\ncudnn/lib\n");
}

TEST_F(GpuCheck, PrintsWhyTheProgramDoesNotStart) {
  const Outcome outcome = check("echo 'libevent.so: cannot open shared object file' >&2; exit 127");
  EXPECT_TRUE(outcome.refused({"libevent.so: cannot open shared object file", "127"}));
  EXPECT_FALSE(mentions(outcome.err, {"no CUDA device"}));
}

TEST_F(GpuCheck, SaysWhenThereIsNoDevice) {
  EXPECT_TRUE(check(R"(echo '{"cuda":{"gpus":[]}}')").refused({"no CUDA device"}));
}

TEST_F(GpuCheck, MeasuresZero3WithEachSettingBesideTheDefault) {
  write_script("bin/mpirun", R"(shift 5; exec "$@")");
  write_script("build/benchmarks/mantissa_step", R"(case $5,$6,${NCCL_MAX_CTAS:-} in
    full,,) echo 200 0 ;; full,--bf16-wire,) echo 300 0 ;; full,,8) echo 400 0 ;; *) echo 100 0 ;; esac)");
  ASSERT_EQ(check(R"(echo '[{"memory_bytes":1},{"memory_bytes":1}]')", "scaling").status, 0);
  EXPECT_TRUE(mentions(
      read_text(at("gpu-report.md")),
      {"--shard full | 200 | 2.00", "--gradient-wire bf16 | 300 | 3.00", "NCCL_MAX_CTAS=8 | 400 | 4.00"}));
}

TEST_F(GpuCheck, PutsTheEstimateBesideEachKernelOfTheProfile) {
  const std::filesystem::path step = programs_folder() / "benchmarks/mantissa_step";
  if (!exists(step)) GTEST_SKIP() << "this build has no benchmarks";
  write_script("build/benchmarks/mantissa_step", fmt::format(R"(exec '{}' "$@")", step));
  write("build/estimates.json",
        R"({"runs": {"tiny/fp8-fast": {"seconds": 7.5, "spans": {"cross-entropy": {"seconds": 0.125}}}}})");
  ASSERT_EQ(check(R"(echo '[{"memory_bytes":1}]')", "--tiny profile").status, 0);
  EXPECT_EQ(
      run(R"(grep -c -e '^| cross-entropy .*% | 125.00 |$' -e '^| the step .* 7500.00 |$' gpu-report.md)")
          .out,
      "2\n");
}

// Bash stands in for the bundled program, and a copy of this machine's glibc for the bundled glibc.
class BundleLauncher : public Scripts {
 protected:
  void SetUp() override {
    copy_script("bundle-launcher", "runtime");
    ASSERT_EQ(run(R"sh(cp -L "$(command -v bash)" program.real &&
                       cp -L $(ldd program.real | grep -o '/[^ ]*/libc\.so\.6') runtime &&
                       cp -L $(ldd program.real | grep -o '/[^ ]*/ld-[^ ]*' | tail -n 1) runtime/ld.so)sh")
                  .status,
              0);
  }

  // Returns whether the program loads the bundled libc when that libc claims to be `version`. A child process
  // must never load it.
  bool takes_packed(const std::string& version) const {
    write("runtime/glibc-version", "glibc " + version + "\n");
    write("commands", "cat /proc/$$/maps >program; cat /proc/self/maps >child; echo \"$1\"; exit 7");
    const Outcome outcome = run("runtime/bundle-launcher $PWD/program commands 'two words'");
    EXPECT_EQ(outcome.status, 7) << outcome.err;
    EXPECT_EQ(outcome.out, "two words\n");
    EXPECT_FALSE(mentions(read_text(at("child")), {"runtime/libc.so.6"}));
    return mentions(read_text(at("program")), {"runtime/libc.so.6"});
  }
};

TEST_F(BundleLauncher, TakesThePackedGlibcOnlyOnAnOlderNode) {
  EXPECT_TRUE(takes_packed("2.100"));
  EXPECT_FALSE(takes_packed(gnu_get_libc_version()));
  EXPECT_FALSE(takes_packed("2.9"));
}

TEST_F(BundleLauncher, TakesThePackedLibrariesIfTheNodeLacksOne) {
  const Outcome renamed =
      run(R"sh(cp -L $(ldd program.real | grep -o '/[^ ]*/libtinfo\.so\.6') runtime/libother.so.6 &&
                                   LC_ALL=C sed -i 's/libtinfo\.so\.6/libother.so.6/' program.real)sh");
  if (renamed.status != 0) GTEST_SKIP() << "this Bash does not use libtinfo";
  EXPECT_TRUE(takes_packed("2.9"));
}

using Architectures = Workspace;

TEST_F(Architectures, BlackwellCompilesAsItsFamilyAndKeepsPlainPtx) {
  write("list.cmake", fmt::format("include(\"{}/cmake/cuda.cmake\")\n", source_folder()) + R"(
    set(list 80 90-real 100 103-real 120-virtual 121-real 100a 120f)
    mantissa_use_family_targets(list)
    message("${list}"))");
  EXPECT_EQ(run("cmake -DMANTISSA_CUDA=OFF -P list.cmake").err,
            "80;90-real;100f-real;100-virtual;103f-real;120-virtual;121f-real;100a;120f\n");
}

TEST_F(Architectures, OnlyTheBundleCompilesForAmpereAndAda) {
  const auto commands_of = [&](const std::string& target) {
    return run(fmt::format("ninja -C '{}' -t commands {}", programs_folder(), target));
  };
  const Outcome kernels = commands_of("mantissa_bundle_kernels");
  if (kernels.status != 0) GTEST_SKIP() << "this is no Ninja build with CUDA and the benchmarks";
  EXPECT_TRUE(mentions(kernels.out, {"sm_80", "sm_89", "[compute_90,sm_90]", "--fmad=false"}));
  EXPECT_TRUE(mentions(commands_of("mantissa_bundle").out, {"mantissa_bundle_kernels"}));
  for (const char* target : {"all", "mantissa", "mantissa_gpu_tests", "mantissa_bandwidth", "mantissa_step"})
    EXPECT_FALSE(mentions(commands_of(target).out, {"mantissa_bundle_kernels"})) << target;
}

}  // namespace
}  // namespace mantissa::test
