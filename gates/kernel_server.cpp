// Runs CPU kernels for another process, so that a build for another architecture needs no Python of its own.
// neon.py is the client. Every number on the wire is 8 bytes, and text is a length and its bytes.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "_native/host.h"

namespace tw {
namespace {

enum Status : Index { kDone, kIndexError, kValueError };

std::map<std::string, const KernelEntry*>& kernels() {
  static std::map<std::string, const KernelEntry*> table;
  return table;
}

void receive(void* target, size_t bytes) {
  if (std::fread(target, 1, bytes, stdin) != bytes) std::exit(0);  // the client has gone
}

template <class Number = Index> Number receive() {
  Number value;
  receive(&value, sizeof value);
  return value;
}

void send(Index value) { std::fwrite(&value, sizeof value, 1, stdout); }

void send(const std::string& text) {
  send(text.size());
  std::fwrite(text.data(), 1, text.size(), stdout);
}

// A copy of a tensor's whole storage, aligned as the original is. Tensors that share one there share it here.
struct Storage {
  Storage()
      : size(receive()),
        misalignment(receive()),
        memory(static_cast<char*>(allocate_aligned(size + misalignment + 1))) {
    receive(data(), size);
  }
  ~Storage() { free_aligned(memory); }
  char* data() const { return memory + misalignment; }

  const Index size, misalignment;
  char* const memory;
};

class Call {
 public:
  Call() {
    std::string name(receive(), '\0');
    receive(name.data(), name.size());
    entry_ = kernels().at(name);
    for (Index count = receive(); count > 0; --count) bases_.push_back(storages_.emplace_back().data());
    for (const char* letter = entry_->signature; *letter; ++letter) arguments_.push_back(receive_argument(*letter));
  }

  void run() const {
    try {
      entry_->call(arguments_.data());
      reply(kDone, "");
    } catch (const std::out_of_range& error) {
      reply(kIndexError, error.what());
    } catch (const std::invalid_argument& error) {
      reply(kValueError, error.what());
    }
  }

 private:
  Argument receive_argument(char letter) {
    if (letter == 'T') return {.tensor = receive_tensor()};
    if (letter == 'r') return {.real = receive<double>()};
    if (letter == 'i') return {.integer = receive()};
    std::vector<Tensor>& list = lists_.emplace_back(receive());
    for (Tensor& item : list) item = receive_tensor();
    return {.list = {list.data(), static_cast<Index>(list.size())}};
  }

  Tensor receive_tensor() {
    const auto dtype = static_cast<DType>(receive());
    if (dtype == DType::none) return {};
    char* const base = bases_.at(receive());
    char* const data = base + receive();
    const int ndim = receive();
    std::vector<Index>& sizes = sizes_.emplace_back(2 * ndim);
    for (Index& size : sizes) size = receive();
    return {data, dtype, ndim, sizes.data(), sizes.data() + ndim};
  }

  void reply(Status status, const std::string& message) const {
    send(status);
    send(message);
    for (const Storage& storage : storages_) std::fwrite(storage.data(), 1, storage.size, stdout);
    std::fflush(stdout);
  }

  const KernelEntry* entry_;
  std::list<Storage> storages_;
  std::vector<char*> bases_;
  std::list<std::vector<Index>> sizes_;
  std::list<std::vector<Tensor>> lists_;
  std::vector<Argument> arguments_;
};

}  // namespace

void set_thread_count(int threads);

bool add_kernel(const KernelEntry* entry) { return kernels().emplace(entry->name, entry).second; }

}  // namespace tw

int main() {
  tw::send(tw::kernels().size());
  for (const auto& [name, entry] : tw::kernels()) {
    tw::send(name);
    tw::send(entry->signature);
  }
  std::fflush(stdout);
  tw::set_thread_count(2);
  for (;;) tw::Call().run();
}
