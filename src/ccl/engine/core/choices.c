/* The table of choices. Its ranges of sizes never overlap within one key. */
#include "program.h"

#include <stdlib.h>
#include <string.h>

/* The first entry that does not lie wholly before this size of this key. */
static size_t position_of(const ChoiceTable *table, ChoiceKey key, size_t nbytes) {
    size_t low = 0, high = table->n_entries;
    while (low < high) {
        size_t middle = (low + high) / 2;
        const ChoiceEntry *entry = &table->entries[middle];
        if (entry->key.bits != key.bits ? entry->key.bits < key.bits : entry->max_bytes < nbytes)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

Choice *find_choice(const ChoiceTable *table, ChoiceKey key, size_t nbytes) {
    size_t position = position_of(table, key, nbytes);
    if (position == table->n_entries)
        return NULL;
    const ChoiceEntry *entry = &table->entries[position];
    return entry->key.bits == key.bits && entry->min_bytes <= nbytes ? entry->choice : NULL;
}

bool add_choice(ChoiceTable *table, ChoiceEntry entry) {
    pthread_mutex_lock(&table->lock);
    size_t position = position_of(table, entry.key, entry.min_bytes);
    ChoiceEntry *entries = realloc(table->entries, (table->n_entries + 1) * sizeof entry);
    if (entries) {
        memmove(entries + position + 1, entries + position,
                (table->n_entries++ - position) * sizeof entry);
        entries[position] = entry;
        table->entries = entries;
    }
    pthread_mutex_unlock(&table->lock);
    return entries;
}
