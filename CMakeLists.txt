cmake_minimum_required(VERSION 3.18)
project(tilewright LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(TILEWRIGHT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(TILEWRIGHT_KERNEL_SERVER "Build checks/kernel_server.cpp, for one instruction set, in place of the extension" OFF)

find_package(OpenMP REQUIRED)

# Lowest first: where objects share a library template, the linker keeps the first copy, which any CPU can run.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(all_isas portable avx2 avx512 avx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(all_isas portable neon)
else()
  set(all_isas portable)
endif()
set(TILEWRIGHT_ISAS "${all_isas}" CACHE STRING "The instruction sets to build, lowest first")

set(flags_avx2 -mavx2 -mfma -mf16c)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
set(flags_avx512bf16 ${flags_avx512} -mavx512bf16)

set(package ${CMAKE_CURRENT_SOURCE_DIR}/src/tilewright)
file(GLOB native_sources CONFIGURE_DEPENDS ${package}/_native/*.cpp)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ${package}/_ops/*.cpp)

if(TILEWRIGHT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  # Calls in place of inline checks, and -O1, keep the build to minutes.
  add_compile_options(${sanitizers} -g1 --param=asan-instrumentation-with-call-threshold=0)
  add_link_options(${sanitizers})
  set(optimization -O1)
  set(symbols NOSTRIP)
else()
  set(optimization -O2)
endif()

if(TILEWRIGHT_KERNEL_SERVER)
  set(product kernel_server)
  add_executable(kernel_server checks/kernel_server.cpp ${package}/_native/host.cpp)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  set(product _C)
  nanobind_add_module(_C NOMINSIZE ${symbols} ${native_sources})
  install(TARGETS _C LIBRARY DESTINATION tilewright)
endif()
target_include_directories(${product} PRIVATE ${package})
target_link_libraries(${product} PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

foreach(isa IN LISTS TILEWRIGHT_ISAS)
  add_library(kernels_${isa} OBJECT ${kernel_sources})
  target_include_directories(kernels_${isa} PRIVATE ${package})
  target_compile_definitions(kernels_${isa} PRIVATE TW_ISA=${isa} TW_ISA_${isa})
  # No contraction: a multiply and an add fuse only where the source says fma, so every path rounds alike.
  target_compile_options(kernels_${isa} PRIVATE ${optimization} -ffp-contract=off -fno-math-errno -fno-strict-aliasing ${flags_${isa}})
  target_link_libraries(${product} PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
  add_dependencies(${product} kernels_${isa})
endforeach()
