# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# Divides the job's GPUs among its slots, in whichever vendors' variables the job was given.

sp_amd_device=/dev/kfd

# Sets sp_gpu_variables to the variables that slots divide, and lowers sp_slot_count to what their devices can supply.
sp_find_gpus() {
    sp_gpu_variables='' sp_relative_gpu_variables=''
    # The scheduler's variables already describe a job's only slot.
    [ "$sp_gpus_per_slot" != 0 ] && { [ -z "$sp_is_batch" ] || [ "$sp_slot_count" != 1 ]; } || return 0
    for sp_name in ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL CUDA_VISIBLE_DEVICES ZE_AFFINITY_MASK; do
        eval "[ -n \"\${$sp_name-}\" ]" || continue
        if sp_is_applied_after_rocr "$sp_name"; then
            sp_relative_gpu_variables="$sp_relative_gpu_variables $sp_name"
        else
            sp_gpu_variables="$sp_gpu_variables $sp_name"
        fi
    done
    [ -n "$sp_gpu_variables" ] || sp_enumerate_gpus
    for sp_name in $sp_gpu_variables; do
        eval "sp_devices=\$$sp_name"
        sp_count=$(($(sp_count_items "$sp_devices") / sp_gpus_per_slot))
        sp_slot_count=$((sp_count < 1 ? 1 : sp_count < sp_slot_count ? sp_count : sp_slot_count))
    done
}

# VARIABLE. Succeeds if its indexes count only the devices that ROCR_VISIBLE_DEVICES leaves visible.
sp_is_applied_after_rocr() {
    case ${ROCR_VISIBLE_DEVICES:+$1} in
        HIP_* | GPU_*) return 0 ;;
        CUDA_*) [ -e "$sp_amd_device" ] ;;
        *) return 1 ;;
    esac
}

# Lists the node's devices from index 0, unless other jobs may hold some of them.
sp_enumerate_gpus() {
    sp_requested_gpu_count=$((sp_slot_count * sp_gpus_per_slot)) sp_name=CUDA_VISIBLE_DEVICES
    if ! sp_device_count=$(PATH=$sp_worker_path && nvidia-smi -L 2>/dev/null | grep -c ^GPU); then
        sp_device_count=$sp_requested_gpu_count
        [ ! -e "$sp_amd_device" ] || sp_name=ROCR_VISIBLE_DEVICES
        ! command -v xpu-smi >/dev/null || sp_name=ZE_AFFINITY_MASK
    fi
    [ -z "$sp_is_batch" ] || [ -n "$sp_fills_node" ] || [ "$sp_device_count" -le $sp_requested_gpu_count ] || return 0
    export "$sp_name=$(PATH=$sp_worker_path seq -s , 0 $((sp_device_count - 1)))"
    sp_gpu_variables=$sp_name
}

# Call once in each slot.
sp_export_slot_gpus() {
    for sp_name in $sp_gpu_variables; do
        eval "sp_devices=\$$sp_name"
        export "$sp_name=$(sp_print_share "$sp_devices" "$sp_slot" "$sp_gpus_per_slot")"
    done
    for sp_name in $sp_relative_gpu_variables; do
        export "$sp_name=$(PATH=$sp_worker_path seq -s , 0 $((sp_gpus_per_slot - 1)))"
    done
}
