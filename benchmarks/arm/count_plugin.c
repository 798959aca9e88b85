/* A QEMU plugin that counts the guest's instructions. Each getppid() in the guest prints the
 * count since the one before. Debian ships no qemu-plugin.h, so this declares the few calls that
 * it needs, as version 1 of the plugin interface (QEMU 6 to 8) has them. */
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>

enum { kInlineAdd = 0, kAarch64Getppid = 173 };

typedef uint64_t PluginId;
typedef struct Block Block;

size_t qemu_plugin_tb_n_insns(const Block* block);
void qemu_plugin_register_vcpu_tb_exec_inline(Block* block, int op, void* sum, uint64_t amount);
void qemu_plugin_register_vcpu_tb_trans_cb(PluginId id, void (*callback)(PluginId, Block*));
void qemu_plugin_register_vcpu_syscall_cb(PluginId id, void (*callback)(PluginId, unsigned, int64_t));

int qemu_plugin_version = 1;
static uint64_t since_mark;

static void on_translation(PluginId id, Block* block) {
  qemu_plugin_register_vcpu_tb_exec_inline(block, kInlineAdd, &since_mark,
                                           qemu_plugin_tb_n_insns(block));
}

static void on_system_call(PluginId id, unsigned cpu, int64_t number) {
  if (number != kAarch64Getppid) return;
  printf("instructions %" PRIu64 "\n", since_mark);
  fflush(stdout);
  since_mark = 0;
}

int qemu_plugin_install(PluginId id, const void* info, int argc, char** argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
  return 0;
}
