# The search core, without Python. Each kernel file is compiled for its own instruction set.
add_library(surefoot_core STATIC
  copy.cpp dispatch.cpp pack.cpp rerank.cpp shortlist.cpp team.cpp kernels/portable.cpp)
set_target_properties(surefoot_core PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(surefoot_core PUBLIC cxx_std_17)
target_include_directories(surefoot_core PUBLIC .)
find_package(Threads REQUIRED)
target_link_libraries(surefoot_core PUBLIC Threads::Threads)

# A fused multiply-add would change the exact formula's last bit from one processor to the next.
if(MSVC)
  target_compile_options(surefoot_core PRIVATE /fp:precise)
else()
  target_compile_options(surefoot_core PRIVATE
    -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing
    -Wall -Wextra -Wno-ignored-attributes -Wno-uninitialized -Wno-psabi
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

function(add_kernel name msvc_flag)
  target_sources(surefoot_core PRIVATE kernels/${name}.cpp)
  if(MSVC)
    set_source_files_properties(kernels/${name}.cpp PROPERTIES COMPILE_OPTIONS "${msvc_flag}")
  else()
    set_source_files_properties(kernels/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
  endif()
endfunction()

set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()

if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(surefoot_core PRIVATE SUREFOOT_X86)
  set(avx512 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  add_kernel(avx2 /arch:AVX2 -mavx2 -mfma)
  add_kernel(avx512 /arch:AVX512 ${avx512})
  add_kernel(avx512_vnni /arch:AVX512 ${avx512} -mavx512vnni)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mamx-int8 compiler_has_amx)
  if(compiler_has_amx AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_compile_definitions(surefoot_core PRIVATE SUREFOOT_AMX)
    add_kernel(amx "" ${avx512} -mavx512vnni -mamx-tile -mamx-int8)
  endif()
elseif(processor MATCHES "^(aarch64|arm64)$" AND NOT MSVC)
  target_compile_definitions(surefoot_core PRIVATE SUREFOOT_ARM)
  add_kernel(neon_dot "" -march=armv8.2-a+dotprod)
endif()
