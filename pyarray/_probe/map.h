// A table from addresses to pointers, with open addressing. It makes no Python objects, so using
// it never starts a collection. It is inline because each birth and death goes through it.
#pragma once

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    struct Entry {
        const void *key;
        void *value;
    } *entries;
    size_t capacity, used;
} Map;

enum { LEAST_CAPACITY = 256 };

static inline size_t map_home(const Map *map, const void *key) {
    return (size_t)((uintptr_t)key * UINT64_C(0x9E3779B97F4A7C15) >> 32) & (map->capacity - 1);
}

// The key's entry, or the empty one where it would go.
static inline struct Entry *map_locate(const Map *map, const void *key) {
    size_t i = map_home(map, key);
    while (map->entries[i].key && map->entries[i].key != key) {
        i = (i + 1) & (map->capacity - 1);
    }
    return &map->entries[i];
}

static inline bool map_resize(Map *map, size_t capacity) {
    Map resized = {PyMem_RawCalloc(capacity, sizeof(struct Entry)), capacity, map->used};
    if (!resized.entries) return false;
    for (size_t i = 0; i < map->capacity; i++) {
        if (map->entries[i].key) *map_locate(&resized, map->entries[i].key) = map->entries[i];
    }
    PyMem_RawFree(map->entries);
    *map = resized;
    return true;
}

static inline void *map_get(const Map *map, const void *key) {
    return map->used ? map_locate(map, key)->value : NULL;
}

// Makes room for this many keys in all, and one more.
static inline int map_reserve(Map *map, size_t count) {
    if (2 * count < map->capacity) return 0;
    size_t capacity = map->capacity ? 4 * map->capacity : LEAST_CAPACITY;
    while (2 * count >= capacity) capacity *= 2;
    if (map_resize(map, capacity)) return 0;
    PyErr_NoMemory();
    return -1;
}

// Replacing a key's value cannot fail.
static inline int map_put(Map *map, const void *key, void *value) {
    bool is_full = 2 * map->used >= map->capacity;
    if (is_full && !map_get(map, key) && map_reserve(map, map->used) < 0) return -1;
    struct Entry *entry = map_locate(map, key);
    if (!entry->key) map->used++;
    *entry = (struct Entry){key, value};
    return 0;
}

static inline void map_clear(Map *map) {
    PyMem_RawFree(map->entries);
    *map = (Map){NULL, 0, 0};
}

static inline void *map_pop(Map *map, const void *key) {
    struct Entry *entry = map->used ? map_locate(map, key) : NULL;
    if (!entry || !entry->key) return NULL;
    void *value = entry->value;
    // A lookup stops at an empty entry, so those that were pushed past this one move up.
    size_t mask = map->capacity - 1, gap = (size_t)(entry - map->entries);
    for (size_t i = (gap + 1) & mask; map->entries[i].key; i = (i + 1) & mask) {
        if (((i - map_home(map, map->entries[i].key)) & mask) >= ((i - gap) & mask)) {
            map->entries[gap] = map->entries[i];
            gap = i;
        }
    }
    map->entries[gap] = (struct Entry){NULL, NULL};
    map->used--;
    if (map->capacity > LEAST_CAPACITY && 32 * map->used < map->capacity) {
        map_resize(map, map->capacity / 4);
    }
    return value;
}
