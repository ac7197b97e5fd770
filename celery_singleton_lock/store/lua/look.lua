-- Reads records as they are at one moment, and changes nothing.
--   KEYS  epoch, the records
--   reply the time, when Redis last forgot, and each record's fields and values

local records = {}
for i = 2, #KEYS do
  local fields = redis.pcall('HGETALL', KEYS[i])
  records[i - 1] = fields.err and {} or fields
end
return cjson.encode({now = now, forgot = forgot == 'forgot' and tonumber(born) or 0, records = records})
