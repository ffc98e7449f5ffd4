-- Runs a fill, except on the keys whose lease has been voided since its nil.
-- ARGV[1] says how many leases follow, as (place in KEYS, name, epoch); a lease with no epoch is voided
-- instead. Then comes whether a dropped fill deletes its key, and then the command.
local first, dropped = 3 * ARGV[1] + 3
for at = 2, first - 2, 3 do
  local lease, epoch = ARGV[at + 1], ARGV[at + 2]
  local record = epoch == '' and redis.pcall('set', lease, '1:void', 'xx', 'keepttl') or redis.pcall('get', lease)
  -- A table is an error, or the reply to that SET.
  if epoch ~= '' and type(record) ~= 'table'
    and epoch ~= (record and (record:match('^1:%d+:%d+:%d+:%d+:(%d+)') or record:match('^1:(%d+)'))) then
    dropped = dropped or {}
    dropped[tonumber(ARGV[at])] = true
  end
end
if not dropped then return redis.pcall(unpack(ARGV, first)) end
for place, key in ipairs(KEYS) do
  if not dropped[place] then
    redis.call('mset', key, ARGV[first + 2 * place])
  elseif ARGV[first - 1] == '1' then
    redis.pcall('del', key)
  end
end
return { ok = 'FENCED' }
