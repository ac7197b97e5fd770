-- Finds the keys that have made a script fail.
--   KEYS   any
--   args   kinds: for each key, the word that its name starts with
--   reply  the kinds of those that are not in the stored format
--include format

-- Scripts read a line from its front, and no further than MOST_STEPS of _lines.lua.
local FRONT = 500

local function check(key, kind)
  if kind == 'job' or kind == 'lock' then
    read_whole(key)
  elseif kind == 'line' then
    for _, text in ipairs(redis.call('ZRANGE', key, 0, FRONT)) do decoded(text, TICKET) end
  elseif kind == 'order' then
    for _, text in ipairs(redis.call('ZRANGE', key, 0, -1)) do decoded(text, PLACE) end
  elseif kind == 'revoked' or kind == 'variants' then
    redis.call('ZCARD', key)
  end
end

local bad = {}
for _, kind in ipairs(args.kinds) do
  if not pcall(check, next_key(), kind) then bad[#bad + 1] = kind end
end
return cjson.encode({bad = bad})
