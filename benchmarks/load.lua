-- wrk script for http_load.py. Arguments: workload name, quote id prefix, mean delay between requests in milliseconds.
wrk.method, wrk.headers["Content-Type"] = "POST", "application/json"

local BATCH_SIZE = 100
local ITEM_COUNT = 1000
local PRELOADED_QUOTE_COUNT = 1000
local random = math.random
local build_request, id_prefix
local request_count, is_validation_call = 0, true

local function format_request(market, fields)
  return ('{%s"market":"%s","covariates":{"x0":%f,"x1":%f,"x2":%f,"x3":%f,"x4":%f}}'):format(
    fields, market, random(), random(), random(), random(), random())
end

local function format_quote(quote_index)
  return format_request("m", quote_index and ('"quote_id":"%s-%09d",'):format(id_prefix, quote_index) or "")
end

local function format_item_quote(market)
  return format_request(market, ('"item_id":"sku-%d",'):format(random(ITEM_COUNT) - 1))
end

local function format_feedback(quote_index)
  return ('{"quote_id":"%s-%09d","revenue":%d}'):format(id_prefix, quote_index, random() < 0.4 and 20 or 0)
end

local function format_batch(format_item)
  local items = {}
  for i = 1, BATCH_SIZE do items[i] = format_item(BATCH_SIZE * request_count + i - 1) end
  return table.concat(items, ",")
end

local workloads = {
  quote = function() return "/quote", format_quote() end,
  items = function() return "/quote", format_item_quote("items") end,
  inventory = function() return "/quote", format_item_quote("inventory") end,
  feedback = function() return "/feedback", format_feedback(request_count) end,
  quote_batch = function()
    return "/quote/batch", '{"quotes":[' .. format_batch(function() return format_quote() end) .. "]}"
  end,
  feedback_batch = function() return "/feedback/batch", '{"feedback":[' .. format_batch(format_feedback) .. "]}" end,
  -- Alternates quotes and feedback. Feedback lags by PRELOADED_QUOTE_COUNT quotes, so its quote is already committed.
  mixed = function()
    if request_count % 2 == 0 then return "/quote", format_quote(PRELOADED_QUOTE_COUNT + request_count / 2) end
    return "/feedback", format_feedback((request_count - 1) / 2)
  end,
}

-- wrk requires the global names init, delay, request and done.
function init(args)
  build_request, id_prefix = workloads[args[1]], args[2]
  local mean_delay_ms = tonumber(args[3])
  if mean_delay_ms > 0 then delay = function() return math.floor(2 * mean_delay_ms * random() + 0.5) end end
end

function request()
  local path, body = build_request()
  -- wrk calls request() once to validate the script, and does not send that result.
  if is_validation_call then is_validation_call = false else request_count = request_count + 1 end
  return wrk.format(nil, path, nil, body)
end

function done(summary, latency)
  local errors = summary.errors
  local error_count = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(summary.requests, summary.duration, error_count, latency:percentile(50), latency:percentile(99))
end
