#include "gate/patching.hpp"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "core/arithmetic.hpp"

namespace oakum::gate {
namespace {

using Word = std::uintptr_t;
using Changes = std::map<Word*, Word>;

// A table starts with its size in bytes, or has none and starts with a function.
constexpr Word kLargestTable = 8192;

struct Library {
  Word base;
  std::span<const Elf64_Phdr> segments;

  const Elf64_Phdr* segment(Elf64_Word type, Word address) const {
    const auto found = std::ranges::find_if(segments, [&](const Elf64_Phdr& each) {
      return each.p_type == type && address - base - each.p_vaddr < each.p_memsz;
    });
    return found == segments.end() ? nullptr : &*found;
  }

  Word value(Elf64_Sxword tag) const {
    for (const Elf64_Phdr& each : segments) {
      if (each.p_type != PT_DYNAMIC) continue;
      for (auto* entry = reinterpret_cast<const Elf64_Dyn*>(base + each.p_vaddr); entry->d_tag; ++entry) {
        if (entry->d_tag == tag) return entry->d_un.d_val;
      }
    }
    return 0;
  }

  // The loader adds the base to these, unless they are read-only.
  template <typename Item>
  Item* table(Elf64_Sxword tag) const {
    const Word address = value(tag);
    return reinterpret_cast<Item*>(address && address < base ? base + address : address);
  }

  std::size_t symbol_count() const {
    if (const auto* classic = table<const Elf64_Word>(DT_HASH)) return classic[1];
    const auto* hash = table<const Elf64_Word>(DT_GNU_HASH);
    const std::span buckets(hash + 4 + 2 * hash[2], hash[0]);
    Elf64_Word last = std::ranges::max(buckets);
    if (last < hash[1]) return hash[1];
    while (!(buckets.data()[hash[0] + last - hash[1]] & 1)) ++last;
    return last + 1;
  }

  int protection(Word page, Word page_size) const {
    const Elf64_Phdr* relro = segment(PT_GNU_RELRO, page + page_size - 1);
    int allowed = PROT_READ;
    for (const Elf64_Phdr& each : segments) {
      const Word start = base + each.p_vaddr;
      if (relro || each.p_type != PT_LOAD || start >= page + page_size || start + each.p_memsz <= page)
        continue;
      allowed |= (each.p_flags & PF_W ? PROT_WRITE : 0) | (each.p_flags & PF_X ? PROT_EXEC : 0);
    }
    return allowed;
  }

  bool write(const Changes& changes) const {
    const auto page_size = static_cast<Word>(getpagesize());
    for (auto next = changes.begin(); next != changes.end();) {
      const Word page = round_down(reinterpret_cast<Word>(next->first), page_size);
      const int allowed = protection(page, page_size);
      if (mprotect(reinterpret_cast<void*>(page), page_size, allowed | PROT_WRITE) != 0) return false;
      for (; next != changes.end() && reinterpret_cast<Word>(next->first) < page + page_size; ++next) {
        __atomic_store_n(next->first, next->second, __ATOMIC_RELEASE);
      }
      mprotect(reinterpret_cast<void*>(page), page_size, allowed);
    }
    return true;
  }
};

std::vector<Library> libraries() {
  std::vector<Library> all;
  dl_iterate_phdr(
      [](dl_phdr_info* each, std::size_t, void* found) {
        static_cast<std::vector<Library>*>(found)->push_back(
            {each->dlpi_addr, {each->dlpi_phdr, each->dlpi_phnum}});
        return 0;
      },
      &all);
  return all;
}

std::optional<Library> library_at(const void* address) {
  for (const Library& each : libraries()) {
    if (each.segment(PT_LOAD, reinterpret_cast<Word>(address))) return each;
  }
  return {};
}

Word stand_in(const Replace& replace, const char* name, Word function) {
  return reinterpret_cast<Word>(replace(name, reinterpret_cast<void*>(function)));
}

}  // namespace

Span code_around(const void* function) {
  const Library library = library_at(function).value();
  const Elf64_Phdr* code = library.segment(PT_LOAD, reinterpret_cast<Word>(function));
  return {library.base + code->p_vaddr, code->p_memsz};
}

bool replace_exports(const void* function, const Replace& replace) {
  const Library library = library_at(function).value();
  const auto* names = library.table<const char>(DT_STRTAB);
  Changes changes;
  for (Elf64_Sym& symbol : std::span(library.table<Elf64_Sym>(DT_SYMTAB), library.symbol_count())) {
    if (symbol.st_shndx == SHN_UNDEF || ELF64_ST_TYPE(symbol.st_info) != STT_FUNC) continue;
    const Word offset =
        stand_in(replace, names + symbol.st_name, library.base + symbol.st_value) - library.base;
    if (offset != symbol.st_value) changes[&symbol.st_value] = offset;
  }
  return library.write(changes);
}

bool replace_imports(const Replace& replace) {
  bool is_done = true;
  for (const Library& library : libraries()) {
    const auto* symbols = library.table<const Elf64_Sym>(DT_SYMTAB);
    const auto* names = library.table<const char>(DT_STRTAB);
    Changes changes;
    for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
      for (const Elf64_Rela& each :
           std::span(library.table<const Elf64_Rela>(table), library.value(size) / sizeof(Elf64_Rela))) {
        const Elf64_Sym& symbol = symbols[ELF64_R_SYM(each.r_info)];
        auto* const place = reinterpret_cast<Word*>(library.base + each.r_offset);
        if (!symbol.st_name || symbol.st_shndx != SHN_UNDEF || each.r_offset % sizeof(Word)) continue;
        if (const Word found = stand_in(replace, names + symbol.st_name, *place); found != *place)
          changes[place] = found;
      }
    }
    is_done &= library.write(changes);
  }
  return is_done;
}

[[gnu::no_sanitize_address]] bool replace_in_table(void** table, Span code, const Replace& replace) {
  const Word size = reinterpret_cast<Word>(table[0]);
  const bool has_size = size > 0 && size <= kLargestTable;
  Changes changes;
  for (Word at = 0; at < (has_size ? size : kLargestTable) / sizeof(Word); ++at) {
    if (code.holds(table[at])) {
      changes[reinterpret_cast<Word*>(table + at)] = reinterpret_cast<Word>(replace("", table[at]));
    } else if (!has_size) {
      break;
    }
  }
  if (const std::optional<Library> library = library_at(table)) return library->write(changes);
  for (const auto& [place, value] : changes) *place = value;  // It is on the heap.
  return true;
}

}  // namespace oakum::gate
