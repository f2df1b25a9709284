// The cards' capacity, and which addresses are valid. A device address is a host address of this process.
#pragma once

#include "call.hpp"

namespace oakum::sim {

inline void* pointer_to(Address address) { return reinterpret_cast<void*>(address); }
inline Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

// Takes `bytes` of the card, or refuses the call as out of memory.
void charge(Card& card, std::uint64_t bytes);
void refund(Card& card, std::uint64_t bytes);

// The entry of `regions` that holds `address`, or null.
std::pair<const Address, Region>* region_at(Address address);

// Whether work on `card` may use all of `range`. `access` is kAccessRead or kAccessReadWrite.
bool can_access(const Card& card, Range range, int access);

// Addresses for a region that is not a mapping. The card's memory is the caller's business.
Address add_region(Region region);
void erase_region(Address start);

// Frees what the card's context allocated.
void free_regions(Card& card);

}  // namespace oakum::sim
