# Sourced by build.sh and test/container.sh.

# stage_weights SOURCE DIRECTORY: copy a shipped model, a checkpoint, or the models of a run or a cross-validation
# into DIRECTORY, under names that do not collide. It needs $root, the root of the clone.
stage_weights() {
  local source=$1 directory=$2 checkpoint staged_count=0
  [ -e "$source" ] || source="$root/weights/$source.safetensors"
  for checkpoint in "$source" "$source"/model.safetensors "$source"/fold*/model.safetensors; do
    if [ -f "$checkpoint" ]; then
      install -m 644 "$checkpoint" "$directory/member$(($(ls "$directory" | wc -l))).safetensors"
      staged_count=$((staged_count + 1))
    fi
  done
  chmod 755 "$directory"
  if [ "$staged_count" = 0 ]; then
    echo "error: --weights $1 is not a shipped model, a checkpoint or a training run" >&2
    return 2
  fi
}
