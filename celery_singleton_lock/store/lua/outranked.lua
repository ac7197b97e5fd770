-- Which running jobs a newer call is to restart.
--   KEYS   each one's record
--   args   ranks: of each one's message
--   reply  the positions of those for which a higher rank has been published

local outranked = {}
for i, rank in ipairs(args.ranks) do
  local ok, is_outranked = pcall(function(key) -- A bad record must not keep the others from hearing.
    return tonumber(cjson.decode(redis.call('HGET', key, 'state')).newest.rank) > tonumber(rank)
  end, next_key())
  if ok and is_outranked then outranked[#outranked + 1] = i end
end
return cjson.encode({outranked = outranked})
