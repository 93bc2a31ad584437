# The search core, without Python. Each kernel file is compiled for its own instruction set.
add_library(surefoot_core STATIC
  assign.cpp dense.cpp dense_search.cpp finite.cpp nearest_row.cpp sort.cpp sparse.cpp sums.cpp
  copy.cpp dispatch.cpp pack.cpp rerank.cpp shortlist.cpp team.cpp kernels/portable.cpp
  bits/nearest.cpp bits/rows.cpp bits/scan.cpp kernels/bits_portable.cpp
  pruning/bounds.cpp pruning/scan.cpp
  pruning/kd_order.cpp pruning/tree_build.cpp pruning/tree_search.cpp)
set_target_properties(surefoot_core PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(surefoot_core PUBLIC cxx_std_17)
target_include_directories(surefoot_core PUBLIC .)
find_package(Threads REQUIRED)
target_link_libraries(surefoot_core PUBLIC Threads::Threads)

# The exact formula must not be fused: see the pragmas in kernel.h.
if(MSVC)
  target_compile_options(surefoot_core PRIVATE /fp:precise)
else()
  target_compile_options(surefoot_core PRIVATE
    -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing
    -Wall -Wextra -Wno-ignored-attributes -Wno-uninitialized -Wno-psabi
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

set(processors "${CMAKE_SYSTEM_PROCESSOR}")
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processors "${CMAKE_OSX_ARCHITECTURES}")
endif()
list(LENGTH processors processor_count)

# A universal2 build compiles every file once for each processor. So each flag must name the
# processor that it is for, and a kernel file is empty without its processor's macro.
function(flags_for_processor out)
  if(processor_count GREATER 1)
    list(TRANSFORM ARGN PREPEND "-Xarch_${processor} ")
  endif()
  list(JOIN ARGN " " flags)
  set(${out} "${flags}" PARENT_SCOPE)
endfunction()

function(define_for_processor macro)
  flags_for_processor(flags -D${macro})
  target_compile_options(surefoot_core PRIVATE "SHELL:${flags}")
endfunction()

function(add_kernel name msvc_flag)
  target_sources(surefoot_core PRIVATE kernels/${name}.cpp)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
    set(flags ${msvc_flag})
  else() # clang-cl too, whose /arch:AVX512 leaves out VNNI
    flags_for_processor(flags ${ARGN})
  endif()
  set_source_files_properties(kernels/${name}.cpp PROPERTIES COMPILE_FLAGS "${flags}")
endfunction()

foreach(processor IN LISTS processors)
  if(processor MATCHES "^(x86_64|AMD64|amd64)$")
    define_for_processor(SUREFOOT_X86)
    set(avx512 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl)
    add_kernel(avx2 /arch:AVX2 -mavx2 -mfma)
    add_kernel(avx512 /arch:AVX512 ${avx512})
    add_kernel(avx512_vnni /arch:AVX512 ${avx512} -mavx512vnni)
    add_kernel(bits_avx2 /arch:AVX2 -mavx2 -mpopcnt)
    add_kernel(bits_avx512 /arch:AVX512 ${avx512} -mpopcnt)
    if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
      include(CheckCXXCompilerFlag)
      check_cxx_compiler_flag(-mamx-int8 compiler_has_amx)
      if(compiler_has_amx)
        define_for_processor(SUREFOOT_AMX)
        add_kernel(amx "" ${avx512} -mavx512vnni -mamx-tile -mamx-int8)
      endif()
    endif()
  elseif(processor MATCHES "^(aarch64|arm64)$" AND NOT MSVC)
    define_for_processor(SUREFOOT_ARM)
    add_kernel(neon_dot "" -march=armv8.2-a+dotprod)
    set(i8mm_since_GNU 10)
    set(i8mm_since_Clang 11)
    set(i8mm_since_AppleClang 13)
    if(CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL "${i8mm_since_${CMAKE_CXX_COMPILER_ID}}")
      define_for_processor(SUREFOOT_I8MM)
      add_kernel(neon_i8mm "" -march=armv8.2-a+dotprod+i8mm)
    endif()
    add_kernel(bits_neon "" -march=armv8-a)
  endif()
endforeach()
