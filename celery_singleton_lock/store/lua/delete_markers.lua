-- These messages were acknowledged, so the broker will not bring them back.
--   KEYS  their markers
--include records runs

write_even_if_full()
for key in next_key do
  local marker = read_marker(key)
  if marker and not (marker.copied or marker.pending) then redis.call('DEL', key) end
end
return ''
