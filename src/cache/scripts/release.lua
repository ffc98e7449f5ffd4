-- Deletes each lease that still has its record. ARGV[1] has the records, with a space between them.
local found = redis.call('mget', unpack(KEYS))
-- Nearly always all are unchanged. Redis gives false for a missing one, which cannot be joined.
local is_whole, joined = pcall(table.concat, found, ' ')
if is_whole and joined == ARGV[1] then return redis.call('del', unpack(KEYS)) end
local index = 0
for record in ARGV[1]:gmatch('%S+') do
  index = index + 1
  if found[index] == record then redis.call('del', KEYS[index]) end
end
